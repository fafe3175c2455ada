"""The guard in each scheduler: it answers the front end, and runs nothing on dummy or partly written weights.

The ranks of a replica schedule in lockstep. So all that changes what they run happens here, while they handle the
same request, and on flags that they have agreed on.
"""

import logging
import secrets
from typing import Any

import msgspec
import torch
from sglang.srt.managers import io_struct as requests

from fp8sync.adapters.serving.discovery import Announcement, WorkerCall
from fp8sync.adapters.serving.guard_flags import why_not_serve
from fp8sync.adapters.serving.worker_end import WorkerEnd
from fp8sync.adapters.sglang import releases
from fp8sync.adapters.sglang.messages import PREFIX, State
from fp8sync.adapters.sglang.sink import SglangSink

log = logging.getLogger("fp8sync")


class Guard:
    """Make it before the scheduler's loop starts. It holds requests by SGLang's own pause, whoever lifts that."""

    def __init__(self, scheduler: Any, sink: SglangSink) -> None:
        self._scheduler = sink.scheduler = scheduler
        self._sink = sink
        self._end = WorkerEnd(sink, self._describe)
        group = scheduler.tp_group
        self._rank = releases.data_parallel_rank(scheduler) * group.world_size + group.rank_in_group
        self._is_paused = False  # by someone else
        self._why_not_serve = why_not_serve(dirty=False, unfilled=sink.is_unfilled)
        self._salt = ""  # stands for the current weights in the keys of the prefix cache
        self._read_early: list[Any] = []  # results that are still in the scheduler's queue
        self._dispatch, scheduler._request_dispatcher = scheduler._request_dispatcher, self._handle
        self._enqueue, scheduler._add_request_to_queue = scheduler._add_request_to_queue, self._enqueue_salted
        self._read_result, scheduler.process_batch_result = scheduler.process_batch_result, self._read_result_once
        if self._why_not_serve:
            log.warning("fp8sync: requests wait for a sync, because %s", self._why_not_serve)
            self._retract()

    def _handle(self, request: Any) -> Any:
        if isinstance(request, requests.DestroyWeightsUpdateGroupReqInput) and request.group_name.startswith(PREFIX):
            state = self._answer(msgspec.json.decode(request.group_name.removeprefix(PREFIX), type=WorkerCall | None))
            return requests.DestroyWeightsUpdateGroupReqOutput(
                success=True, message=msgspec.json.encode(state).decode()
            )
        if isinstance(request, requests.ReleaseMemoryOccupationReqInput | requests.ResumeMemoryOccupationReqInput):
            return self._sleep_or_wake(request)
        output = self._dispatch(request)
        if isinstance(request, requests.PauseGenerationReqInput | requests.ContinueGenerationReqInput):
            self._is_paused = isinstance(request, requests.PauseGenerationReqInput)
            if self._why_not_serve:
                self._retract()
        return output

    def _answer(self, call: WorkerCall | None) -> State:
        """Call back or lend this thread, and then act on what became of the weights."""
        sink, scheduler = self._sink, self._scheduler
        sink.was_written = False
        if call:
            self._read_results_early()
            try:
                self._end.answer(call)
            except Exception as error:  # it would end the scheduler
                log.error("cannot answer the trainer: %s", error)
        own = self._rank, sink.was_written, sink.is_dirty, sink.is_unfilled, scheduler.is_fully_idle()
        ranks, written, dirty, unfilled, idle = self._gather(own)
        self._why_not_serve = why_not_serve(dirty=any(dirty), unfilled=any(unfilled))
        if call and any(written):
            self._retire_old_caches(continues=call.continues and not self._why_not_serve, is_idle=all(idle))
            if not self._why_not_serve:
                releases.label_tokens(scheduler, sink.weight_version)
                self._serve()
        is_asleep = bool(releases.sleeping_tags(scheduler))
        return State(ranks, self._why_not_serve, is_asleep, any(written), sink.weight_version)

    def _gather(self, own: tuple[int, ...]) -> list[list[int]]:
        """Each of these numbers, from all ranks of the replica."""
        group = self._scheduler.tp_group
        table = torch.zeros(len(own), group.world_size, dtype=torch.int64, device="cpu")
        table[:, group.rank_in_group] = torch.tensor(own, device="cpu")
        if group.world_size > 1:
            torch.distributed.all_reduce(table, group=group.cpu_group)
        return list(table.tolist())

    def _describe(self, token: str) -> Announcement:
        ranks = self._scheduler.tp_group.world_size
        is_one_queue = self._scheduler.attn_tp_group.world_size == ranks  # else its ranks differ in being idle
        return Announcement(token=token, rank=self._rank, ranks=ranks, holds_idle=is_one_queue)

    def _retire_old_caches(self, continues: bool, is_idle: bool) -> None:
        """See to it that no request which starts from now on uses what the old weights computed.

        SGLang can flush its prefix cache only while it is idle. Else a new salt hides the old entries.
        """
        self._salt = f"fp8sync-{secrets.token_hex(8)}:"
        for request in self._scheduler.waiting_queue:
            self._apply_salt(request)
        if not continues:
            self._retract()
        if is_idle and "kv_cache" not in releases.sleeping_tags(self._scheduler):
            self._scheduler.flush_cache(empty_cache=False)
        releases.drop_embeddings()

    def _enqueue_salted(self, request: Any, *arguments: Any, **keywords: Any) -> Any:
        """A request is queued just when it holds no KV cache: at its start, and after each retraction."""
        self._apply_salt(request)
        return self._enqueue(request, *arguments, **keywords)

    def _apply_salt(self, request: Any) -> None:
        own_key = (request.extra_key or "").removeprefix(getattr(request, "fp8sync_salt", ""))
        request.extra_key, request.fp8sync_salt = self._salt + own_key or None, self._salt

    def _read_results_early(self) -> None:
        """The batch under way ran on the old weights, so its tokens go out before the version changes."""
        for batch, result in releases.batches_under_way(self._scheduler):
            if not any(result is each for each in self._read_early):
                self._read_result(batch, result)
                self._read_early.append(result)

    def _read_result_once(self, batch: Any, result: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._read_early and self._read_early[0] is result:
            del self._read_early[0]
            return None
        return self._read_result(batch, result, *arguments, **keywords)

    def _sleep_or_wake(self, request: Any) -> Any:
        """Without a backup on the host, the memory saver discards the weights."""
        sink, settings = self._sink, self._scheduler.server_args
        were_asleep = sink.are_weights_asleep
        is_release = isinstance(request, requests.ReleaseMemoryOccupationReqInput)
        discards = settings.enable_memory_saver and not settings.enable_weights_cpu_backup
        if discards and is_release and not were_asleep and "weights" in (request.tags or ["weights"]):
            for each in sink.loaded:
                each.loose.save()
        output = self._dispatch(request)
        sink.are_weights_asleep = "weights" in releases.sleeping_tags(self._scheduler)
        if discards and sink.are_weights_asleep and not were_asleep:
            sink.is_unfilled = True
            self._why_not_serve = why_not_serve(dirty=False, unfilled=True)
            self._retract()
        elif discards and were_asleep and not sink.are_weights_asleep:
            for each in sink.loaded:
                each.loose.restore()
        return output

    def _retract(self) -> None:
        """Pause, and queue the running requests again."""
        self._scheduler.pause_generation(requests.PauseGenerationReqInput(mode="retract"))

    def _serve(self) -> None:
        if not self._is_paused:
            self._scheduler.continue_generation(requests.ContinueGenerationReqInput(torch_empty_cache=False))
