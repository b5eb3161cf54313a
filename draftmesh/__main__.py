from draftmesh.tools.cli.main import main

main()
