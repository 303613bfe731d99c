"""The liveness check that locks and run markers share."""

import os
import socket
import subprocess
import sys
import time

from grms_luigi.storage import ProcessIdentity


def test_may_be_running_detects_reused_pid():
    process = ProcessIdentity.get_current()
    assert process.may_be_running()
    assert process.may_be_running(started_before=time.time() + 60)
    assert not process.may_be_running(started_before=0)


def test_may_be_running_detects_zombie_and_reaped_process():
    with subprocess.Popen([sys.executable, "-c", "pass"]) as child:
        process = ProcessIdentity(socket.gethostname(), child.pid)
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert not process.may_be_running()
    assert not process.may_be_running()


def test_may_be_running_assumes_remote_process_is_alive():
    assert ProcessIdentity("elsewhere", os.getpid()).may_be_running(started_before=0)
