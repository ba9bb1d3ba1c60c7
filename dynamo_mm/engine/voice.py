"""An engine for a Piper voice. A job is one clause, whose tokens are its characters."""

import hashlib
import os
import queue
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from dynamo_mm.errors import StartupError
from dynamo_mm.models.voices import Voice
from dynamo_mm.protocol.codec import PROTOCOL_VERSION
from dynamo_mm.protocol.fairness import FairQueue, Ledger, Standing
from dynamo_mm.protocol.messages import Cancel, Command, Compute, Failed, Inspected, Report
from dynamo_mm.protocol.request import LONGEST_CLAUSE, Speak
from dynamo_mm.protocol.status import EngineInfo, WorkerStats

_HALF_LIFE_SECONDS = 30


@dataclass(eq=False)
class _Clause:
    order: Compute
    standing: Standing


class VoiceEngine:
    def __init__(self, voice: Voice, threads: int) -> None:
        # Otherwise ONNX Runtime reports its use to Microsoft.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime
        from piper import PiperConfig, PiperVoice

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Idle threads would spin on the cores that the chat model needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        weights = voice.file.read_bytes()
        try:
            session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
            self._voice = PiperVoice(session, PiperConfig.from_dict(dict(voice.settings)))
            self._speak("Hello.", Speak(None, 1.0))
        except Exception as error:
            raise StartupError(f"the voice {voice.file.name} cannot be run: {error}") from None
        identity = hashlib.sha256(weights).hexdigest()[:32]
        self.info = EngineInfo(
            (("protocol version", str(PROTOCOL_VERSION)), ("model", identity)),
            max_seq_len=LONGEST_CLAUSE,
            block_size=LONGEST_CLAUSE,
            shares_blocks=False,
            has_tower=False,
            transport="",
            description=f"a voice at {voice.rate:,} Hz, on ONNX Runtime",
        )
        self._inbox: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._ledger = Ledger(_HALF_LIFE_SECONDS)
        self._waiting: FairQueue[_Clause] = FairQueue(self._ledger)
        self._by_job: dict[str, _Clause] = {}
        self._stats = WorkerStats()

    def submit(self, command: Command) -> None:
        self._inbox.put(command)

    def wait(self, timeout: float) -> bool:
        with suppress(queue.Empty):
            while True:
                self._take(self._inbox.get(timeout=0 if self._by_job else timeout))
                timeout = 0
        return bool(self._by_job)

    def step(self) -> Report:
        order, started = self._waiting.take().order, time.monotonic()
        del self._by_job[order.job]
        assert isinstance(order.task, Speak)
        event: Inspected | Failed
        try:
            text = "".join(map(chr, order.prompt.token_ids))
            event = Inspected(order.job, self._speak(text, order.task))
        except Exception as error:
            event = Failed(order.job, f"The voice failed: {error}", 500)
        seconds, before = time.monotonic() - started, self._stats
        self._ledger.charge(order.prompt.standing, seconds)
        self._stats = replace(
            before,
            steps=before.steps + 1,
            busy_seconds=before.busy_seconds + seconds,
            prompt_tokens_computed=before.prompt_tokens_computed + order.prompt.length,
        )
        return Report((event,))

    def stats(self) -> WorkerStats:
        return replace(self._stats, waiting=len(self._by_job))

    def advanced(self) -> Collection[str]:
        return ()

    def cached_keys(self) -> tuple[bytes, ...]:
        return ()

    def disk_keys(self) -> tuple[bytes, ...]:
        return ()

    def close(self) -> None:
        del self._voice

    def _take(self, command: Command) -> None:
        if isinstance(command, Compute):
            clause = self._by_job[command.job] = _Clause(command, command.prompt.standing)
            self._waiting.add(clause)
        elif isinstance(command, Cancel) and command.job in self._by_job:
            self._waiting.discard(self._by_job.pop(command.job))

    def _speak(self, text: str, how: Speak) -> np.ndarray:
        from piper import SynthesisConfig

        # Piper takes what is in double brackets for phonemes, and eSpeak obeys control characters.
        text = "".join(c if c.isprintable() else " " for c in text).replace("[", "[ ")
        settings = SynthesisConfig(how.speaker, self._voice.config.length_scale / how.speed)
        sentences = [each.audio_int16_array for each in self._voice.synthesize(text, settings)]
        return np.concatenate([np.zeros(0, np.int16), *sentences])
