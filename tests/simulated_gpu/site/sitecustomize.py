"""Python runs this at start-up. It puts the pretend driver in place, and the device as soon as torch is imported."""

import importlib.util
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
from simulated_gpu import driver

sys.path.pop()


class AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch" or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        load = spec.loader.exec_module

        def load_and_simulate(module):
            load(module)
            self.simulation = importlib.import_module("simulated_gpu.device").simulating()
            self.simulation.__enter__()

        spec.loader.exec_module = load_and_simulate
        return spec


driver.install()
if driver.visible():
    sys.meta_path.insert(0, AfterTorch())
