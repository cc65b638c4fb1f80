apiVersion: v2
name: stacktap
description: A continuous profiler on every node
version: 0.1.0
appVersion: 0.1.0
# For securityContext.appArmorProfile.
kubeVersion: ">=1.30.0-0"
