def close_preparers(preparers):
    """As the gateway's exit does."""
    preparers._fork_server.close()
    while not preparers._idle.empty():
        preparers._idle.get().close()
