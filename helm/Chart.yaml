apiVersion: v2
name: draftmesh
description: LLM serving with exact speculative decoding, as a mesh of gRPC services
type: application
version: 0.2.0
appVersion: "0.2.0"
