import tempfile

import psutil

from draftmesh.config.options import KVCacheOptions, PoolSize
from draftmesh.tools.launcher.supervisor import Service, Supervisor


def test_options_may_be_large_and_show_in_no_command_or_environment():
    """As large as those of a thousand adapters, or a few thousand keys."""
    with tempfile.TemporaryDirectory() as folder:
        options = KVCacheOptions(
            listen=f"unix:{folder}/kvcache",
            run_dir=folder,
            shm_dir=folder,
            device="cpu",
            pool=(PoolSize("s3cret", 1024),) * 4000,
        )
        supervisor = Supervisor([Service("kvcache", "kvcache", options, options.listen)], 60)
        try:
            supervisor.start()
            child = psutil.Process(supervisor.processes["kvcache"].pid)
            assert "s3cret" not in str((child.cmdline(), child.environ()))
        finally:
            supervisor.stop()
    assert supervisor.processes["kvcache"].returncode == 0
