"""Compiles the hot modules with mypyc when a wheel is built. pyproject.toml has all the rest.

If that fails, as it does with no C compiler, the wheel holds the same modules as plain Python.
MESHMQ_COMPILE=1 makes a failure an error, and MESHMQ_COMPILE=0 does not try. An editable
installation is never compiled, so that a change to the source takes effect.
"""

import os
import sys
import tempfile
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext

# None may define a msgspec Struct, since mypyc drops the annotations that those are made from.
# None may need a generator expression to be lazy, since mypyc makes most of them lists.
# None may take a user's arguments either: compiled code answers a wrong type with a bare TypeError.
HOT_MODULES = {
    "meshmq": "framing layout matching",
    "meshmq/client": "producer",
    "consensus": "elections follower leader log replica space",
    "mesh": "audience interest router",
    "node": "admission batching bodies consumers core costs duties fair_queue fan_out gateway "
    "log_view memory metering pacing publish_order publishers recalls roster sessions spreading "
    "subscribers turns",
    "node/broker": "backlog consuming flow history lanes machine publishing queue ranges rates "
    "state tenant tending tickets timers timetable work",
    "node/broker/mqtt": "applying filters subscribing",
    "node/rules": "sightings supervisor",
    "node/protocols/mqtt": "client conversation decoding encoding feeds fields intake outflow "
    "packets spelling subscriptions terms writer",
}
WANTED = os.environ.get("MESHMQ_COMPILE", "")


class MaybeCompiled(Distribution):
    def has_ext_modules(self) -> bool:
        return WANTED != "0"


class Compile(build_ext):
    def run(self) -> None:
        if self.editable_mode:
            return
        self.remove_compiled()  # An earlier build in this folder may have left some.
        try:
            self.check_compiler()
            self.compile()
        except (Exception, SystemExit) as error:  # mypyc exits when it cannot translate.
            if WANTED == "1":
                raise
            self.remove_compiled()
            print(f"MeshMQ was not compiled, and will be slower: {error}", file=sys.stderr)

    def check_compiler(self) -> None:
        """Before mypyc spends its time on C that nothing could compile."""
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <Python.h>\n")
            self.build([Extension("probe", [str(source)])], folder)

    def compile(self) -> None:
        from mypyc.build import mypycify

        paths = [
            f"{folder}/{name}.py" for folder, names in HOT_MODULES.items() for name in names.split()
        ]
        # The build has few of the dependencies, and `make lint` is where the types are checked.
        options = ["--config-file=", "--follow-imports=silent", "--ignore-missing-imports"]
        extensions = mypycify(
            [*options, f"--cache-dir={self.build_temp}/mypy", *paths],
            opt_level="1",
            debug_level="0",
            group_name="meshmq.hot",
            target_dir=self.build_temp,
        )
        self.build(extensions, self.build_lib)

    def build(self, extensions: list[Extension], folder: str) -> None:
        command = build_ext(Distribution({"ext_modules": extensions}))
        command.build_lib, command.build_temp = folder, self.build_temp
        command.ensure_finalized()
        command.run()

    def remove_compiled(self) -> None:
        for path in Path(self.build_lib).rglob("*.so"):
            path.unlink()


setup(distclass=MaybeCompiled, cmdclass={"build_ext": Compile})
