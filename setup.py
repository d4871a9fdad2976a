"""setup.cfg has the metadata. This adds the files that `tagray init` writes to the wheel."""

from setuptools import setup
from setuptools.command.build_py import build_py


class WithStarterFiles(build_py):
    def run(self) -> None:
        super().run()
        starter = f"{self.build_lib}/tagray/starter"
        for folder in ("cluster", "sweeps"):
            self.copy_tree(folder, f"{starter}/{folder}")
        self.copy_file("cluster.yaml", starter)


setup(cmdclass={"build_py": WithStarterFiles})
