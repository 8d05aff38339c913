"""The supervisor of one trial, as a process of its own: `python -m unleak.fix.watching FOLDER`."""

import sys

from unleak.shadowing import put_standard_library_first

JOB, OUTCOME = "job", "outcome"  # in the folder


def main(name: str) -> None:
    put_standard_library_first()  # `-m` has put the project's folder before it
    import contextlib
    import os
    import pickle
    from pathlib import Path

    from unleak.agent import variables
    from unleak.peak.measuring import PeakJob, measure
    from unleak.process.fork import die_with_parent
    from unleak.supervisor.job import NotStarted, Supervisor
    from unleak.supervisor.signals import Relay

    folder = Path(name)
    die_with_parent()
    os.environ[variables.TRIAL] = str(folder)
    job = pickle.loads((folder / JOB).read_bytes())
    with contextlib.closing(Relay()) as relay:
        try:
            if isinstance(job, PeakJob):
                outcome: tuple[object, int, bool] = measure(job, relay)
            else:
                supervisor = Supervisor(job, relay)
                outcome = supervisor.run(lambda finding: None), supervisor.status, bool(supervisor.stopped_by)
        except NotStarted as error:
            sys.exit(str(error))
    (folder / OUTCOME).write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    main(sys.argv[1])
