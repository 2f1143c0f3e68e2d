- id: retouch-lint
  name: retouch lint
  description: Find PyTorch weight writes that are lost without an error.
  entry: retouch lint
  language: python
  types_or: [python, jupyter]
