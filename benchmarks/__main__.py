import argparse
import importlib
import platform
import subprocess
import sys

NAMES = ("first_token", "host_copy", "codec", "disk_cap", "memory", "pins", "rollback")


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs the benchmarks, each in a process of its own.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(NAMES)} (default: all)")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    if args.here:
        importlib.import_module(f"benchmarks.{args.names[0]}").main()
        return
    print(f"{platform.platform()}, Python {platform.python_version()}")
    for name in args.names or NAMES:
        print(f"\n== {name}", flush=True)
        subprocess.run([sys.executable, "-m", "benchmarks", "--here", name], check=True)


if __name__ == "__main__":
    main()
