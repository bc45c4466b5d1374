"""Python runs this as it starts. It puts the simulated card in when the backend is imported."""

import ast
import os
import sys
from importlib.machinery import PathFinder

recorder = None
if data_file := os.environ.get("SIMULATED_COVERAGE"):
    import coverage

    recorder = coverage.Coverage(
        data_file, data_suffix=True, auto_data=True, include=["*/sweeper/*", "*/sweeper_kernels/*"]
    )
    recorder.set_option("run:disable_warnings", ["no-data-collected"])
    recorder.start()


class _Finder:
    def find_spec(self, name, path, target=None):
        if name != "sweeper.devices.cuda.backend":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_install(module):
            load(module)
            from tests.simulated.card import install
            from tests.simulated.machines import Machine

            machine = Machine(*ast.literal_eval(os.environ["SIMULATED_MACHINE"]))
            # A worker is killed, not left to exit, so it saves whenever it tidies up.
            install(module, machine, on_tidy=recorder.save if recorder else lambda: None)

        spec.loader.exec_module = load_and_install
        return spec


sys.meta_path.insert(0, _Finder())
