apiVersion: v2
name: meshmq
description: One site of a MeshMQ event mesh.
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.28.0-0"
