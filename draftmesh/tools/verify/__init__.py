"""`draftmesh verify`: checks that a mesh gives the answers in a log."""
