import logging

import luigi
import pytest

from grms_luigi.errors import InputError

MESSAGE = "Line 7: the count is invalid."


class MalformedLineError(InputError):
    pass


class FailingMethodTask(luigi.Task):
    failing_method = luigi.Parameter()

    def raise_if_failing(self, method):
        if method == self.failing_method:
            raise MalformedLineError(MESSAGE) from ValueError("cause")

    def complete(self):
        self.raise_if_failing("complete")
        return False

    def requires(self):
        self.raise_if_failing("requires")
        return []

    def run(self):
        self.raise_if_failing("run")


@pytest.mark.parametrize("method", ["complete", "requires", "run"])
def test_log_filter_shortens_traceback_of_error_subclass(method, caplog):
    worker = luigi.worker.Worker(no_install_shutdown_handler=True)
    with worker:
        worker.add(FailingMethodTask(method))
        worker.run()
    errors = [record for record in caplog.records if record.levelno >= logging.ERROR]
    assert [(record.getMessage(), record.exc_info) for record in errors] == [(MESSAGE, None)]
