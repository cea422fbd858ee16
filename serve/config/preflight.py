"""Everything that can be checked about an application before it starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from drafting.checks.context import is_about_positions
from drafting.checks.models import Hardware, Models, model_faults, read_models, setting_faults
from drafting.engine.cpu.defaults import wants_compiling
from drafting.engine.cpu.environment import can_compile
from drafting.engine.drafter.options import drafter_options
from drafting.engine.graphs.census import Census, take_census
from drafting.engine.options import paceline_options
from drafting.engine.process import Answer, Question, review
from drafting.engine.support.refusals import rules_out_heads
from drafting.engine.versions import installed_vllm, version_faults
from drafting.errors import Fault
from serve.config import Config
from serve.config.default_k import with_fitting_k

_WHICH_DRAFTER = ("drafter", "drafter.method", "drafter.model", "drafter.placement")


@dataclass(frozen=True)
class Subject:
    """An application, with its models read once for all checks."""

    config: Config
    models: Models | None = None
    """None when offline."""
    env_vars: Mapping[str, str] = field(default_factory=dict)
    reported: Sequence[Fault] = ()
    """The faults of its args."""
    has_own_packages: bool = False

    @classmethod
    def read(cls, config: Config, offline: bool) -> "Subject":
        if offline:
            return cls(config)
        config = with_fitting_k(config)
        return cls(config, read_models(config.engine_spec(), config.drafter_spec()))

    def own_faults(self) -> list[Fault]:
        """Those that are found without vLLM."""
        config, accelerator = self.config, self.config.accelerator
        memory_gib = accelerator.memory_gib, config.drafter_accelerator.memory_gib
        spec, hardware = (
            config.engine_spec(),
            Hardware(accelerator.name, accelerator.is_amd, *memory_gib),
        )
        found = model_faults(spec, hardware, not self.models, config.drafter_spec(), self.models)
        return [*_not_among(list(setting_faults(spec, hardware)), found), *found]

    def questions(self) -> list[Question]:
        """For the target's engine, and for that of a separate drafter."""
        read = (self.models.target, self.models.drafter) if self.models else ()
        folders = {model.name: model.folder for model in read if model and model.folder}
        spec, drafter = self.config.engine_spec(), self.config.drafter_spec()
        engines = [(paceline_options(spec), spec.on_cpu)]
        engines += [(drafter_options(drafter), drafter.on_cpu)] if drafter else []
        return [
            Question(options, folders, self.env_vars, not on_cpu, self.has_own_packages)
            for options, on_cpu in engines
        ]

    def all_faults(self, target: Answer, *drafter: Answer) -> list[Fault]:
        models = self.models and replace(self.models, context=target.context)
        own = replace(self, models=models).own_faults()
        refused = [*target.faults, *(_of_drafter(f) for answer in drafter for f in answer.faults)]
        if any(map(rules_out_heads, refused)):  # then no other head is a cure
            own = [fault for fault in own if fault.key != "drafter.model"]
        return [*own, *_not_among(refused, [*own, *self.reported])]


def _of_drafter(fault: Fault) -> Fault:
    key, message = (text.replace("target.", "drafter.") for text in (fault.key, fault.message))
    return replace(fault, key=key, message=message.replace("the target's", "the drafter's"))


def _not_among(faults: list[Fault], known: Sequence[Fault]) -> list[Fault]:
    """Without the errors that `known` tell in other words."""

    def topic(fault: Fault) -> str:
        return "drafter" if fault.key in _WHICH_DRAFTER else fault.key

    told = {topic(f) for f in known if f.level == "error" and not is_about_positions(f)}
    return [fault for fault in faults if fault.level == "warning" or topic(fault) not in told]


def drafting_faults(config: Config, offline: bool) -> list[Fault]:
    """Whether the target, the drafter and the hardware suit each other."""
    return Subject.read(config, offline).own_faults()


def reviewed_faults(subjects: Sequence[Subject]) -> list[list[Fault]]:
    """Each one's `drafting_faults`, and what vLLM refuses. This loads vLLM, once."""
    if any(fault.level == "error" for fault in version_faults(installed_vllm())):
        return [subject.own_faults() for subject in subjects]
    questions = [subject.questions() for subject in subjects]
    answers = iter(review([question for own in questions for question in own]))
    pairs = zip(subjects, questions, strict=True)
    return [subject.all_faults(*(next(answers) for _ in own)) for subject, own in pairs]


def graph_census(config: Config) -> Census | None:
    return take_census(config.engine_spec())


def engine_faults(config: Config) -> list[Fault]:
    """Whether what is installed here can run this config."""
    faults = version_faults(installed_vllm())
    options = config.engine_spec().engine_args
    if config.accelerator.is_cpu and wants_compiling(options) and not can_compile():
        cure = "compiling needs g++ and Python's headers; install them, or set enforce_eager: true"
        faults.append(Fault("target.engine_args", cure, "warning"))
    return faults
