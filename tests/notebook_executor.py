"""Execute study notebooks in the calling process, so that tests import the libraries once.

As a script, it is the `lymphoseg` command with this executor in place of Jupyter kernels.
"""

import logging
import sys
import threading
from contextlib import suppress

import matplotlib as mpl
import matplotlib.pyplot as plt
import nbformat

from lymphoseg.cli import main
from lymphoseg.studies import runner

PYPLOT_LOCK = threading.Lock()


def execute_in_process(path, parameters):
    "Replace `runner._execute_notebook`, and restore the global state that a notebook changes."
    notebook = nbformat.read(path, 4)
    namespace = {}
    logger = logging.getLogger("lymphoseg.studies")
    with PYPLOT_LOCK, mpl.rc_context():
        plt.switch_backend("agg")
        try:
            with suppress(SystemExit):  # ends a dry run
                for index, cell in enumerate(notebook.cells):
                    if cell.cell_type == "code":
                        exec(compile(cell.source, f"{path.name}, cell {index}", "exec"), namespace)
                    if "parameters" in cell.metadata.get("tags", ()):
                        namespace.update(parameters)
        finally:
            plt.close("all")
            logger.handlers.clear()
            logger.setLevel(logging.NOTSET)
    return notebook


if __name__ == "__main__":
    runner._execute_notebook = execute_in_process
    sys.exit(main())
