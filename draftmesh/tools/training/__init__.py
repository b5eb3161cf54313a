"""`draftmesh train-head`: distils a draft head from a model's own answers."""
