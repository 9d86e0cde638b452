"""The running store: `Core` owns it, and every user drives its `Put` and its `Load`."""
