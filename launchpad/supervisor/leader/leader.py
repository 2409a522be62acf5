"""The leader's main loop: runs attempts until one succeeds or the restart policy ends the run."""

import asyncio
import signal
from dataclasses import replace

from launchpad.diagnosis.evidence import AttemptEvidence, TerminationReason
from launchpad.diagnosis.formatting import format_diagnosis
from launchpad.diagnosis.result import Diagnosis
from launchpad.errors import ExitCode, LaunchpadError, PreflightError
from launchpad.job_environment import RunResult, TerminationNotice
from launchpad.policy.actions import Action, Finish, Requeue, Restart
from launchpad.policy.decision import RestartPolicy, decide_next_action
from launchpad.policy.events import decode_run_event
from launchpad.policy.failure import Failure
from launchpad.policy.run_state import RunState
from launchpad.probe.wire import Message
from launchpad.record.commands import format_run_command
from launchpad.record.run_directory import Event
from launchpad.redaction import format_command
from launchpad.serialization import decode_record, encode_record
from launchpad.supervisor.agent.agent import Agent
from launchpad.supervisor.agent.worker_group import AttemptPlan
from launchpad.supervisor.leader.attempt import Attempt, AttemptResult
from launchpad.supervisor.leader.missing_ranks import blame_missing_ranks
from launchpad.supervisor.leader.original_failure import blame_original_failure, locate_failure
from launchpad.supervisor.leader.rendezvous import BadNodesError, Rendezvous, format_nodes
from launchpad.supervisor.leader.run_context import RunContext
from launchpad.supervisor.leader.wrapped_command import continue_wrapped_command, is_job_skipped
from launchpad.supervisor.runtime.child_processes import wait_until
from launchpad.supervisor.runtime.signals import StopRequest
from launchpad.units import format_duration

_COMMUNICATION_FAILURES = ("infiniband", "gpu-hardware", "network-interface")
_CROSS_NODE_FAILURES = ("comms-init-hang", "rendezvous-failed", "network-interface")
_EARLY_EXIT_JOIN_TIMEOUT_S = 60


class Leader:
    def __init__(
        self, context: RunContext, state: RunState, last_end_event: Event, master_addr: str
    ) -> None:
        """`last_end_event` is the latest recorded `attempt-ended` event, or an empty dict."""
        self._context, self._job_environment = context, context.job_environment
        self._state, self._master_addr = state, master_addr
        self._spec, self._reporter, self._agent_group = (
            context.spec,
            context.reporter,
            context.agent_group,
        )
        self._policy = RestartPolicy(
            context.catalogue,
            context.spec.max_restarts,
            context.spec.observe_only,
            context.job_environment.requeues_whole_job,
        )
        self._rendezvous, self._last_end_event = Rendezvous(context), last_end_event
        self._attempt_number, self._diagnosis_text = state.next_attempt, ""
        self._pending_diagnosis_text = ""
        self._diagnosis_texts: dict[int, str] = {}  # by attempt number
        context.agent_group.on_termination_notice = self._on_termination_notice
        context.reporter.listeners.append(self._apply_event)

    def _apply_event(self, stored_event: Event) -> None:
        if event := decode_run_event(stored_event):
            self._state = self._state.apply(event)

    async def run(self) -> RunResult:
        """Run the attempts, then release the remote agents and finalize the checkpoints."""
        result = RunResult("failed", "launchpad itself failed", ExitCode.FAILED)
        try:
            result = await self._run_attempts()
        except LaunchpadError as error:
            result = self._convert_error_to_result(self._report_error(error))
            result = self._blame_original_failure(result)
        finally:
            self._print_pending_diagnosis()
            result = replace(result, diagnosis_text=result.diagnosis_text or self._diagnosis_text)
            succeeded = result.state == "succeeded"
            # If only node 0 is requeued, the other agents stay and wait for the next leader.
            if result.state != "queued" or self._job_environment.requeues_whole_job:
                await self._rendezvous.release_nodes(result)
            else:
                await self._rendezvous.release_nodes(
                    result, self._context.signal_handler.terminating_nodes
                )
            await self._agent_group.local_agent.close(kill_orphans=not succeeded)
            if self._agent_group.remote_agents:
                self._agent_group.remote_agents.close()
            if result.state in ("failed", "cancelled"):
                self._context.checkpoint_manager.restart.roll_back()
            self._context.checkpoint_managers.finish(succeeded)
        return result

    def _report_error(self, error: LaunchpadError) -> LaunchpadError:
        """Log `error`, after the rollback: the message states whether a checkpoint was changed."""
        self._print_pending_diagnosis()
        if (
            not isinstance(error, BadNodesError)
            and self._context.checkpoint_manager.restart.roll_back()
        ):
            error.args = (f"{error}; no checkpoint was changed",)
        resume_command = format_run_command("resume", self._reporter.run_directory)
        error.fix = error.fix.replace("launchpad resume", resume_command)
        self._reporter.log(f"{error}\n  fix: {error.fix}")
        return error

    def _blame_original_failure(self, result: RunResult) -> RunResult:
        """Report the original failure if the restart failed before it reached that point."""
        failure_point = self._context.checkpoint_manager.restart.verifier.failure_point
        if (
            result.state == "failed"
            and failure_point
            and failure_point.cause
            and failure_point.attempt != self._attempt_number
        ):
            return blame_original_failure(
                result, failure_point, self._diagnosis_texts.get(failure_point.attempt, "")
            )
        return result

    def _convert_error_to_result(self, error: LaunchpadError) -> RunResult:
        reason, diagnosis_text = str(error).partition("\n")[0], f"{error}\nfix: {error.fix}"
        if (
            isinstance(error, BadNodesError)
            and error.hosts
            and self._job_environment.requeues_whole_job
        ):
            return RunResult(
                "queued", reason, error.exit_code, "comms-init-hang", error.hosts, diagnosis_text
            )
        exit_code = error.exit_code if isinstance(error, PreflightError) else ExitCode.FAILED
        return RunResult(
            "failed", f"{reason}; {error.fix}", exit_code, diagnosis_text=diagnosis_text
        )

    def _on_termination_notice(self, node: int, message: Message) -> None:
        request = decode_record(StopRequest, message["request"])
        self._context.signal_handler.request_stop(
            request, node=node, is_urgent=message["is_urgent"]
        )

    async def _run_attempts(self) -> RunResult:
        signal_handler = self._context.signal_handler
        if self._state.result or self._agent_group.node_infos[0].preflight_error:
            return await self._end_without_training()
        if result := self._decide_unfinished_attempt():
            return result
        self._context.wrapped_jobs.reset_for_rerun()
        while True:
            await self._rendezvous.wait_for_nodes()
            await self._rendezvous.check_nodes_once()
            if request := await signal_handler.wait_for_classification():
                if result := await self._handle_stop_request(request):
                    return result
                self._context.wrapped_jobs.reset_for_rerun()
                continue
            attempt_result, has_progressed = await self._run_attempt()
            result = await self._handle_attempt_result(attempt_result, has_progressed)
            if self._spec.wrap:
                result = await continue_wrapped_command(
                    self._context, attempt_result, result, self._print_pending_diagnosis
                )
            if result:
                return result
            self._attempt_number += 1
            self._reporter.begin_attempt(self._attempt_number)

    async def _end_without_training(self) -> RunResult:
        """End a run that already has a result or failed preflight on node 0.

        Wait briefly for the other nodes, which would otherwise wait for their full join timeout.
        """
        result = self._state.result
        try:
            await self._rendezvous.wait_for_nodes(_EARLY_EXIT_JOIN_TIMEOUT_S)
        except LaunchpadError:
            if preflight_error := not result and self._agent_group.node_infos[0].preflight_error:
                raise PreflightError(preflight_error[0], fix=preflight_error[1]) from None
        assert result is not None
        return RunResult(result.state, result.reason, result.exit_code)

    def _decide_unfinished_attempt(self) -> RunResult | None:
        """Decide on the attempt during which the previous leader was killed."""
        attempt, previous_termination = (
            self._state.attempt,
            self._agent_group.node_infos[0].previous_termination,
        )
        if attempt is None:
            return None
        # The previous leader blamed the other nodes, but was itself the unreachable node.
        was_isolated = (
            attempt.has_lost_all_peers
            and previous_termination
            and previous_termination["cause"] == "node-lost"
        )
        failure = attempt.failure
        if attempt.has_ended and not (was_isolated or failure):
            return None
        self._reporter.writer.attempt = self._attempt_number - 1
        if failure is None:
            notice = (
                decode_record(TerminationNotice, previous_termination)
                if previous_termination
                else TerminationNotice("node-lost", "node 0's supervisor vanished")
            )
            diagnosis = self._diagnose_evidence(
                AttemptEvidence((), termination_reason=self._build_termination_reason(notice, []))
            )
            keys = ("steps", "steps_lost", "peak_ram_bytes") if was_isolated else ()
            counters = {key: self._last_end_event.get(key) for key in keys}
            self._reporter.record("attempt-ended", diagnosis=diagnosis.to_json(), **counters)
            failure = Failure(
                notice.cause, has_trained=attempt.has_trained, has_progressed=attempt.has_progressed
            )
            failure = replace(
                failure,
                rerun_blocker=self._find_rerun_blocker(failure.cause, AttemptEvidence(())),
            )
        # If the action is a requeue, the start of this leader has already executed it.
        action = self._decide_action(failure)
        self._reporter.writer.attempt = self._attempt_number
        is_finished = isinstance(action, Finish)
        return (
            RunResult("failed", action.reason, ExitCode.FAILED, failure.cause)
            if is_finished
            else None
        )

    async def _handle_stop_request(self, request: StopRequest) -> RunResult | None:
        """Return None if only other nodes terminate, so the job can wait for their replacements."""
        signal_handler = self._context.signal_handler
        if (
            not request.notice
            or self._job_environment.requeues_whole_job
            or 0 in signal_handler.terminating_nodes
        ):
            return request.to_run_result()
        await self._rendezvous.release_nodes(
            request.to_run_result(), set(signal_handler.terminating_nodes)
        )
        signal_handler.clear_termination_notice()
        return None

    async def _run_attempt(self) -> tuple[AttemptResult, bool]:
        """Return the attempt's result, and whether it saved a later checkpoint than any before."""
        context, reporter, wrapped_jobs = self._context, self._reporter, self._context.wrapped_jobs
        world_size = 0 if self._spec.wrap else self._agent_group.world_size
        context.checkpoint_managers.select_job(wrapped_jobs.job_number)
        context.checkpoint_manager.restart.superseded_runs = context.superseded_runs
        rejection = self._state.checkpoint_rejections.get(wrapped_jobs.job_number)
        resume = context.checkpoint_manager.prepare_attempt(
            self._attempt_number,
            world_size,
            bool(rejection),
            rejection.failed_path if rejection else None,
        )
        attempt = Attempt(context)
        plan = AttemptPlan(None if self._spec.wrap else resume.edit, resume.env, resume.settings)
        if self._spec.wrap:
            plan = replace(plan, wrap_config=wrapped_jobs.build_wrap_config(resume.edit))
        from_standby = await self._agent_group.start_workers(
            self._attempt_number, plan, self._master_addr
        )
        reporter.record(
            "attempt-started",
            from_standby=from_standby,
            resumed_from=resume.path,
            resumed_step=resume.step,
            world_size=world_size or None,
            hosts=[node_info.host for node_info in self._agent_group.node_infos.values()],
            **(
                {"job": wrapped_jobs.job_number, "continued": wrapped_jobs.continues_command}
                if self._spec.wrap
                else {}
            ),
        )
        if wrapped_jobs.continues_command:
            reporter.log(
                f"attempt {self._attempt_number} is the command's job {wrapped_jobs.job_number + 1}"
            )
        elif self._attempt_number:
            command = format_command([self._spec.script, *resume.args])
            start_mode = "from standby" if from_standby else "cold"
            reporter.log(f"attempt {self._attempt_number} starts {start_mode}: {command}")
        self._preload_diagnosis()
        attempt_result = await attempt.wait_for_result()
        evidence = replace(attempt_result.evidence, resumed_from=resume.path)
        return replace(
            attempt_result, evidence=evidence
        ), context.checkpoint_manager.close_attempt()

    def _preload_diagnosis(self) -> None:
        """Load the diagnosis code while torchrun imports torch, to keep it off the restart path.

        The import is eager because launchpad's installation can change before a failure occurs.
        """
        import launchpad.diagnosis.attempt_diagnosis  # noqa: F401

        self._context.catalogue.prepare()

    async def _handle_attempt_result(
        self, attempt_result: AttemptResult, has_progressed: bool
    ) -> RunResult | None:
        """Diagnose the attempt and execute the policy's action. Return None to start another."""
        request = await self._context.signal_handler.wait_for_classification()
        lost_nodes = attempt_result.lost_nodes
        if attempt_result.interrupt_signal and not request:
            request = StopRequest(attempt_result.interrupt_signal)
        checkpoint_manager = self._context.checkpoint_manager
        if attempt_result.succeeded and not is_job_skipped(attempt_result):
            attempt_result = replace(attempt_result, succeeded=checkpoint_manager.verify_success())
        diagnosis = self._diagnose_result(attempt_result, request)
        self._record_attempt_end(attempt_result, diagnosis)
        self._rendezvous.fence_lost_nodes(lost_nodes)
        if attempt_result.succeeded:
            return RunResult("succeeded", None, ExitCode.SUCCEEDED)
        stacks, catalogue = attempt_result.exception_stacks, self._context.catalogue
        failure_point = (
            None
            if checkpoint_manager.abort_error
            else locate_failure(self._attempt_number, diagnosis, stacks, catalogue)
        )
        checkpoint_manager.restart.record_failure(failure_point)
        if request and not request.notice:
            return request.to_run_result()
        next_resume_method = (
            None if request or lost_nodes else self._find_next_resume_method(diagnosis)
        )
        if checkpoint_manager.abort_error and not next_resume_method:
            raise checkpoint_manager.abort_error
        diagnosis = diagnosis or Diagnosis()
        if lost_nodes and not request and not self._job_environment.requeues_whole_job:
            diagnosis = await self._await_replacements(attempt_result, diagnosis)
        network_error = None
        if diagnosis.cause in _CROSS_NODE_FAILURES and not request and not lost_nodes:
            network_error = await self._rendezvous.test_network()
        failure = self._describe_failure(attempt_result, diagnosis, has_progressed)
        action = self._decide_action(replace(failure, next_resume_method=next_resume_method))
        if network_error:
            result = self._convert_error_to_result(self._report_error(network_error))
            return result if isinstance(action, Requeue) else replace(result, state="failed")
        if isinstance(action, Finish):
            checkpoint_manager.restart.roll_back()
            result = RunResult("failed", action.reason, ExitCode.FAILED, diagnosis.cause)
            return self._blame_original_failure(result)
        if request:
            return await self._handle_stop_request(request)
        if isinstance(action, Requeue):
            hosts = action.excluded_hosts
            return RunResult("queued", diagnosis.summary, ExitCode.FAILED, diagnosis.cause, hosts)
        await self._prepare_restart(action)
        return None

    def _describe_failure(
        self, attempt_result: AttemptResult, diagnosis: Diagnosis, has_progressed: bool
    ) -> Failure:
        cause = diagnosis.cause or "unknown"
        return Failure(
            cause=cause,
            location=diagnosis.place,
            ranks=diagnosis.ranks,
            has_trained=attempt_result.evidence.has_trained,
            has_progressed=has_progressed,
            is_suspected=diagnosis.is_low_confidence,
            resumed_from=attempt_result.evidence.resumed_from,
            exit_code=diagnosis.exit_code,
            host=diagnosis.host,
            failed_path=diagnosis.failed_path,
            has_lost_nodes=bool(attempt_result.lost_nodes),
            unkillable_ranks=tuple(attempt_result.unkillable_ranks),
            rerun_blocker=self._find_rerun_blocker(cause, attempt_result.evidence),
        )

    def _find_rerun_blocker(self, cause: str, evidence: AttemptEvidence) -> str | None:
        if not self._spec.wrap or self._spec.rerun:
            return None
        is_interruption = self._context.catalogue[cause].restart == "free"
        return self._context.wrapped_jobs.find_rerun_blocker(cause, is_interruption, evidence)

    def _find_next_resume_method(self, diagnosis: Diagnosis | None) -> str | None:
        if self._context.wrapped_jobs.has_multiple_jobs and not self._spec.rerun:
            return None
        return self._context.checkpoint_manager.try_next_resume_method(
            (diagnosis and diagnosis.traceback) or ""
        )

    def _diagnose_result(
        self, attempt_result: AttemptResult, request: StopRequest | None
    ) -> Diagnosis | None:
        evidence = attempt_result.evidence
        if attempt_result.succeeded:
            return None
        if request and request.notice:
            terminating_nodes = sorted(self._context.signal_handler.terminating_nodes)
            blamed_nodes = [] if self._job_environment.requeues_whole_job else terminating_nodes
            evidence = replace(
                evidence,
                termination_reason=self._build_termination_reason(request.notice, blamed_nodes),
            )
        elif request and request.signal_number == signal.SIGHUP:
            evidence = replace(evidence, received_sighup=True)
        elif request or self._context.checkpoint_manager.abort_error:
            return None
        elif attempt_result.lost_nodes:
            description = f"heartbeat timed out for {format_nodes(attempt_result.lost_nodes)}"
            if len(attempt_result.lost_nodes) == self._spec.nodes - 1:
                description += ", or node 0 is disconnected"
            notice = TerminationNotice("node-lost", description)
            evidence = replace(
                evidence,
                termination_reason=self._build_termination_reason(
                    notice, attempt_result.lost_nodes
                ),
            )
        elif self._spec.wrap:
            evidence = blame_missing_ranks(evidence, self._agent_group.world_size)
        return self._diagnose_evidence(evidence)

    def _build_termination_reason(
        self, notice: TerminationNotice, nodes: list[int]
    ) -> TerminationReason:
        host = self._agent_group.get_host(nodes[0]) if nodes else None
        return TerminationReason(
            notice.cause, self._agent_group.get_ranks(nodes), notice.evidence, host=host
        )

    def _diagnose_evidence(self, evidence: AttemptEvidence) -> Diagnosis:
        from launchpad.diagnosis.attempt_diagnosis import diagnose_attempt

        diagnosis = diagnose_attempt(evidence, self._context.catalogue)
        self._diagnosis_text = format_diagnosis(diagnosis)
        attempt = self._reporter.writer.attempt
        self._diagnosis_texts[attempt or 0] = self._diagnosis_text
        self._pending_diagnosis_text = (
            f"\nlaunchpad: attempt {attempt} failed\n{self._diagnosis_text}"
        )
        if not self._spec.wrap:  # a wrapped launcher may still print a long traceback
            self._print_pending_diagnosis()
        return diagnosis

    def _print_pending_diagnosis(self) -> None:
        diagnosis_text, self._pending_diagnosis_text = self._pending_diagnosis_text, ""
        if diagnosis_text:
            self._reporter.console.print(diagnosis_text)

    def _record_attempt_end(
        self, attempt_result: AttemptResult, diagnosis: Diagnosis | None
    ) -> None:
        memory = attempt_result.evidence.memory
        abort_error = self._context.checkpoint_manager.abort_error
        self._reporter.record(
            "attempt-ended",
            diagnosis=diagnosis and diagnosis.to_json(),
            rejection=str(abort_error) if abort_error else None,
            steps=attempt_result.step_count,
            steps_lost=attempt_result.lost_step_count,
            was_left_alone=0 < len(attempt_result.lost_nodes) == self._spec.nodes - 1,
            peak_ram_bytes=max(memory.peak_bytes.values(), default=None) if memory else None,
        )

    async def _await_replacements(
        self, attempt_result: AttemptResult, diagnosis: Diagnosis
    ) -> Diagnosis:
        """Wait for the lost nodes. A replacement may report a more precise cause, such as OOM."""
        self._reporter.log(f"waiting for {format_nodes(attempt_result.lost_nodes)} to come back")
        await self._rendezvous.wait_for_nodes()
        node_infos = self._agent_group.node_infos
        for node in attempt_result.lost_nodes:
            previous_termination = (
                node_infos[node].previous_termination if node in node_infos else None
            )
            if previous_termination and previous_termination["cause"] != diagnosis.cause:
                termination_reason = self._build_termination_reason(
                    decode_record(TerminationNotice, previous_termination), [node]
                )
                diagnosis = self._diagnose_evidence(
                    replace(
                        attempt_result.evidence, termination_reason=termination_reason, memory=None
                    )
                )
                self._record_attempt_end(attempt_result, diagnosis)
                break
        return diagnosis

    def _decide_action(self, failure: Failure) -> Action:
        """Record the failure, and then the action that the policy derives from the run's state."""
        self._reporter.record("failure", failure=encode_record(failure))
        action = decide_next_action(self._state, self._policy)
        change = action.change if isinstance(action, Restart) else None
        self._reporter.record(
            "decision",
            action="stop" if isinstance(action, Finish) else "restart",
            reason=action.reason,
            change=change,
            failure=None if change == "resume-method" else encode_record(failure),
        )
        if isinstance(action, Restart):
            self._print_pending_diagnosis()
            delay_text = f" in {format_duration(action.delay_s)}" if action.delay_s else ""
            self._reporter.log(f"restarting{delay_text}: {action.reason}")
        elif isinstance(action, Requeue):
            self._print_pending_diagnosis()
            self._reporter.log(f"requeueing: {action.reason}")
        if failure.cause in _COMMUNICATION_FAILURES:
            self._agent_group.send_command(Agent.invalidate_comms_cache)
        return action

    async def _prepare_restart(self, restart: Restart) -> None:
        signal_handler = self._context.signal_handler
        if restart.change == "probe-comms":
            test_task = asyncio.ensure_future(self._agent_group.call(Agent.recheck_comms, ()))
            await wait_until(lambda: test_task.done() or signal_handler.request)
            log_lines_by_node = test_task.result().values() if test_task.done() else ()
            for line in dict.fromkeys(line for lines in log_lines_by_node for line in lines):
                self._reporter.log(line)
            test_task.cancel()
        await wait_until(lambda: signal_handler.request, restart.delay_s)
