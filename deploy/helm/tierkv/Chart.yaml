apiVersion: v2
name: tierkv
description: A tiered KV cache on each node, in host memory and on local drives, for the inference engines there
type: application
version: 0.1.0
appVersion: "0.1.0"
