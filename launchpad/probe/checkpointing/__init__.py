"""Reports a rank's saves and loads, makes saves atomic, and passes checkpoints to trainers."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..rank import Probe


def install(probe: Probe) -> None:
    # Imported here because the launcher also imports this package, for `names`.
    from . import restart_evidence, resume_options
    from .file_event_handler import FileEventHandler
    from .save_protector import SaveProtector
    from .save_reporter import WARM_UP_STEPS, SaveReporter
    from .trainer_hooks import TrainerHooks
    from .writer_hooks import WriterHooks

    reporter = SaveReporter(probe)
    probe.share_with_children("checkpointing", reporter.get_shared_state, reporter.set_shared_state)
    protector = SaveProtector(reporter)
    event_handler = FileEventHandler(reporter, protector)
    event_handler.install()
    WriterHooks(reporter, event_handler, protector).install()
    TrainerHooks(reporter).install()
    resume_options.install(reporter)
    restart_evidence.install(reporter, event_handler)
    reporter.schedule_progress_report(WARM_UP_STEPS)
