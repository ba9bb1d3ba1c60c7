"""The suite file, in which each key is a section and gives one table."""

import shlex
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveFloat, PositiveInt, ValidationError

from dynamo_mm.bench.figures import TITLES
from dynamo_mm.bench.replay import USUAL_REQUESTS, TraceReplay
from dynamo_mm.bench.workloads import (
    NAMED,
    OF_A_RECORDING,
    OF_A_SUITE,
    Workload,
    of_folder,
    of_goodput,
    of_recording,
    of_trace,
)
from dynamo_mm.config.yaml_file import read_yaml
from dynamo_mm.errors import StartupError

Resource = Literal["GB", "GFLOP", "GOP"]


def _words(line: object) -> list[str]:
    return shlex.split(str(line))


class SuiteServer(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    command: Annotated[list[str], Field(min_length=1), BeforeValidator(_words)]
    env: dict[str, str] = {}
    model: str | None = None
    only: list[str] | None = None  # of the section's workloads
    # By workload, the least that one unit of its figure (a token, say) must read or compute.
    needs: dict[str, tuple[PositiveFloat, Resource]] = {}


class SuiteSection(BaseModel, extra="forbid"):
    servers: dict[str, SuiteServer]
    workloads: dict[str, PositiveInt]  # with their repeats
    also: dict[str, list[str]] = {}  # by workload, figures to show besides its headline
    recording: Path | None = None
    trace: Path | None = None
    documents: dict[str, Path] = {}  # folders of PDFs, each of which is a workload

    @cached_property
    def _replay(self) -> Workload:
        """One for the section, so that all of its servers get the same scale."""
        return of_trace(TraceReplay(self.trace, USUAL_REQUESTS))

    def known(self) -> dict[str, Workload]:
        speech = {n: of_recording(n, self.recording) for n in OF_A_RECORDING if self.recording}
        replay = {"replay": self._replay} if "replay" in self.workloads else {}
        folders = {name: of_folder(name, folder) for name, folder in self.documents.items()}
        return NAMED | OF_A_SUITE | speech | replay | folders | {"goodput": of_goodput()}


def read_suite(path: Path, chosen: list[str]) -> dict[str, SuiteSection]:
    sections = {}
    for name, key in read_yaml(path, str).items():
        try:
            sections[name] = section = SuiteSection.model_validate(key.plain())
        except ValidationError as error:
            first = error.errors()[0]
            raise key.error(f"at {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        used = {n for each in section.servers.values() for n in (*(each.only or ()), *each.needs)}
        for names, allowed in (
            (set(section.workloads), section.known()),
            (used | set(section.also), section.workloads),
            ({figure for figures in section.also.values() for figure in figures}, TITLES),
        ):
            if unknown := names - set(allowed):
                raise key.error(f"names {min(unknown)!r}, which is none of {', '.join(allowed)}")
    if unknown := set(chosen) - set(sections):
        raise StartupError(f"{path} has no section {min(unknown)!r}, only {', '.join(sections)}")
    return {name: sections[name] for name in chosen or sections}
