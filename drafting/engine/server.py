"""A running vLLM engine and its OpenAI app."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp
from vllm import SamplingParams
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.serve.exception_handling.handlers.http import http_exception_handler
from vllm.platforms import current_platform
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.v1.engine.exceptions import EngineDeadError

from drafting.engine.arguments import Arguments
from drafting.engine.exercise import exercise, keep_out_of_metrics
from drafting.engine.generations import count_senders_tokens, follow_generations
from drafting.engine.graphs.plan import limited_reach
from drafting.engine.patches.capacity import refuse_what_does_not_fit
from drafting.engine.patches.refusals import lift_refusals
from drafting.engine.scheduling.factory import Answers, Instructions
from drafting.engine.self_test import self_test
from drafting.engine.sourcing import Sourcing
from drafting.engine.support.limits import why_k_is_held
from drafting.engine.token_by_token import split_streams
from drafting.engine.versions import cli_env_setup
from drafting.engine.wishing import TakeTurn, keep_senders_apart, pass_on_wishes
from drafting.errors import PacelineError
from drafting.fleet.failures import cause_of
from drafting.fleet.messages import SelfTest
from drafting.plan import Plan
from drafting.remote.protocol import Endpoint
from drafting.sources.history import Answer
from drafting.step import Mix, Step

logger = logging.getLogger("ray.serve")

_CPU_WARM_UP_K = 2


def _step(fields: dict[str, Any]) -> Step:
    fields["mix"] = msgspec.convert(fields["mix"], Mix | None)
    return Step(**fields)


Middleware = TypeVar("Middleware", bound=ASGIApp)


class Engine:
    def __init__(self, client: Any, app: FastAPI, cleanup: contextlib.AsyncExitStack) -> None:
        self.client = client
        self.app = app
        self.held = why_k_is_held(client.vllm_config)
        self.reach = limited_reach(client.vllm_config)
        sourcing = Sourcing.of(client.vllm_config)
        self.looks_up = bool(sourcing and sourcing.max_tokens)
        self._cleanup = cleanup
        lift_refusals(client.vllm_config)
        pass_on_wishes(client)
        follow_generations(client)
        keep_out_of_metrics(client)
        refuse_what_does_not_fit(client.input_processor)
        if client.vllm_config.speculative_config:
            split_streams(client)

    @classmethod
    async def start(cls, options: Mapping[str, Any], staged: bool = False) -> "Engine":
        """Do what `vllm serve` does, short of listening."""
        cli_env_setup()
        args = Arguments().parse(options)
        if staged:  # given by name, vLLM would not believe that it can run a pipeline
            from drafting.engine.workers.stages import StagedExecutor

            args.distributed_executor_backend = StagedExecutor
        if args.tool_parser_plugin:
            ToolParserManager.import_tool_parser(args.tool_parser_plugin)
        if args.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
        async with contextlib.AsyncExitStack() as cleanup:
            client = await cleanup.enter_async_context(build_async_engine_client(args))
            tasks = await client.get_supported_tasks()
            app = build_app(args, tasks, client.model_config)
            # vLLM gives OpenAI's shape only to FastAPI's subclass of this.
            app.add_exception_handler(HTTPException, http_exception_handler)
            app.middleware_stack = None
            await init_app_state(client, app.state, args, tasks)
            app.state.server = SimpleNamespace()  # vLLM asks its uvicorn to exit through this
            return cls(client, app, cleanup.pop_all())

    def wrap(self, middleware: Callable[[ASGIApp], Middleware]) -> Middleware:
        """Add an outermost middleware, outside even the handling of errors."""
        stack = self.app.middleware_stack or self.app.build_middleware_stack()
        self.app.middleware_stack = added = middleware(stack)
        return added

    async def model_cards(self) -> list[dict[str, Any]]:
        """As in `/v1/models`."""
        listed = await self.app.state.openai_serving_models.show_available_models()
        return [card.model_dump(mode="json") for card in listed.data]

    def serve_tenants(self, take_turn: TakeTurn | None) -> None:
        """Turns need vLLM's `scheduling_policy: priority`, and replace the clients' priorities."""
        keep_senders_apart(self.client, take_turn)
        count_senders_tokens(self.client)

    @property
    def device_name(self) -> str:
        return str(current_platform.get_device_name(0))

    @property
    def dead(self) -> bool:
        return bool(self.client.errored)

    async def exchange(self, plan: Plan | None, drafters: Sequence[Endpoint] = ()) -> list[Step]:
        """Hand the scheduler a plan and take its steps. It answers when its current step ends."""
        sent = Instructions(plan, tuple(drafters))
        ranks = await self.client.engine_core.call_utility_all_async("paceline_exchange", sent)
        return [_step(fields) for steps in ranks for fields in steps]

    async def share(self, answers: list[Answer]) -> list[Answer]:
        """Add other replicas' answers to the history, and take some of this one's."""
        core = self.client.engine_core
        ranks = await core.call_utility_all_async("paceline_share", Answers(answers))
        return [Answer(**fields) for own in ranks for fields in own]

    async def warm_up(self) -> None:
        """Run the paths that compile on first use, so that no user and no measurement pays."""

        async def generate(name: str, **sampling: Any) -> None:
            params = SamplingParams(max_tokens=4, ignore_eos=True, **sampling)
            prompt = {"prompt_token_ids": [1, 2, 3, 4]}
            async for _ in self.client.generate(prompt, params, f"warm-up-{name}"):
                pass

        logprobs = min(1, abs(self.client.model_config.max_logprobs)) or None
        config = self.client.vllm_config
        quick = config.device_config.device_type == "cpu" and config.model_config.enforce_eager
        if quick:  # no shape is compiled, and each token verified takes its time
            await self.exchange(Plan.fixed(min(config.num_speculative_tokens, _CPU_WARM_UP_K)))
        else:
            await generate("alone", temperature=0, logprobs=logprobs)
        await asyncio.gather(
            generate("greedy", temperature=0, logprobs=logprobs), generate("sampled")
        )
        await self.exchange(None)

    async def prove(self, lengths: Iterable[int]) -> SelfTest:
        """Raise unless it gives the target's own tokens at each K that it will be asked for."""
        max_k = self.client.vllm_config.num_speculative_tokens
        try:
            result = await self_test(self.client, self.exchange, [max_k] if self.held else lengths)
        except PacelineError:
            raise
        except Exception as error:
            logger.exception("The self-test broke off")
            cause = cause_of(error.__cause__ or error)  # vLLM's own wrapper has no message
            raise PacelineError(f"its self-test broke off with {cause}") from error
        await self.exchange(Plan.fixed(max_k))  # its steps and its plan are not the tuner's
        return result

    async def exercise(self, k: int, amid_traffic: bool = False) -> None:
        """Answer the canned prompts."""
        await exercise(self.client, k, amid_traffic)

    def fail_requests(self) -> None:
        self.client.output_processor.propagate_error(EngineDeadError())

    async def close(self) -> None:
        await self._cleanup.aclose()
