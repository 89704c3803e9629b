"""`nautilus explain`."""

from dataclasses import replace
from pathlib import Path

from nautilus import pipeline
from nautilus.cli.output import need_writable, write_output
from nautilus.cli.page import MARK, page
from nautilus.cli.spec import Spec
from nautilus.ir.target import Target
from nautilus.options import Options
from nautilus.report import Fallback, Report
from nautilus.tuning.records import Records


def explanation(spec: Spec, options: Options, target: Target, html: Path | None, force: bool) -> Report:
    if html:
        need_writable(html, MARK, force)
    _, traced = spec.lifted("meta")
    records = Records(pipeline.gpu_of(target), pipeline.setting_for(options, target))
    parts = [
        pipeline.untimed(program, records.setting, records.gpu) for program in (*traced.programs, *traced.backward)
    ]
    report = Report.of(parts, target.name, verified=True)
    breaks = [Fallback("graph break", cause.reason, cause.line) for cause in traced.breaks]
    report = replace(report, fallbacks=[*breaks, *report.fallbacks])
    if html:
        write_output(html, page(spec.name, report, parts, records), MARK, force)
    return report
