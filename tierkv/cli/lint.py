"""Find the fields that keep the prompts of a log from sharing their cache."""

import argparse
import json
from typing import TYPE_CHECKING

from tierkv.cli.table import print_text, printable
from tierkv.errors import ConfigError
from tierkv.traces.prompt import TEXT, TOOLS

if TYPE_CHECKING:
    from tierkv.lint.report import Finding, Report

_MAX_BLOCK_TOKENS = 2**20
_NO_GAIN = 0.001


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG", help="JSON Lines, JSON or CSV of prompts, or - for standard input")
    parser.add_argument(
        "--tokenizer",
        metavar="NAME_OR_FOLDER",
        help="count with this transformers tokenizer and its chat template (default: approximate counts)",
    )
    parser.add_argument("--block-tokens", type=int, default=64, metavar="N", help="tokens in a block (default: 64)")


def run(args: argparse.Namespace) -> int:
    from tierkv.lint.log import read_log
    from tierkv.lint.report import lint
    from tierkv.traces.tokens import approximate_tokens, load_tokenizer

    if not 1 <= args.block_tokens <= _MAX_BLOCK_TOKENS:
        raise ConfigError(f"--block-tokens must be from 1 to {_MAX_BLOCK_TOKENS:,}, not {args.block_tokens}.")
    prompts = read_log(args.log)
    tokenize = approximate_tokens if args.tokenizer is None else load_tokenizer(args.tokenizer)
    report = lint(prompts, tokenize, args.block_tokens)
    if args.json:
        print(json.dumps(_as_json(report, args.tokenizer, args.block_tokens), indent=2))
    else:
        print_text(_as_text(report, args.tokenizer, args.block_tokens))
    return 0


def _as_json(report: "Report", tokenizer: str | None, block_tokens: int) -> dict[str, object]:
    return {
        "prompts": report.prompts,
        "tokens": report.now.tokens,
        "block_tokens": block_tokens,
        "tokenizer": tokenizer,
        "approximate": tokenizer is None,
        "reusable_tokens": report.now.reused,
        "share_now": report.now.share,
        "share_if_all_last": report.if_all_last.share,
        "untried_fields": report.untried,
        "fields": [
            {
                "kind": finding.kind,
                "role": finding.site.role.strip(),
                "message": finding.site.number or None,
                "text_before": finding.site.before,
                "text_after": finding.site.after,
                "samples": finding.samples,
                "prompts": finding.prompts,
                "first_seen": finding.origin,
                "share_if_last": finding.if_last.share,
            }
            for finding in report.findings
        ],
    }


def _as_text(report: "Report", tokenizer: str | None, block_tokens: int) -> str:
    from tierkv.lint.report import BILLING

    lines = [
        f"Prompts: {report.prompts:,}   Tokens: {report.now.tokens:,}   Tokens in a block: {block_tokens:,}",
        "Counts are approximate. Give --tokenizer for a model's own."
        if tokenizer is None
        else f"Counted with {tokenizer!r}.",
        "",
        f"Reusable now: {report.now.share:.1%}",
    ]
    for number, finding in enumerate(report.findings, 1):
        lines += [
            "",
            f"Field {number}: {finding.kind} in {_place(finding)}",
            f"  template  {_quote(finding.site.before.lstrip()[-60:])} <field> {_quote(finding.site.after[:60])}",
            f"  values    {', '.join(map(_quote, finding.samples))}",
            f"  found in  {finding.prompts:,} prompts, first at {finding.origin}",
            f"  reusable if it came last: {finding.if_last.share:.1%}",
        ]
        if finding.if_last.share - report.now.share < _NO_GAIN < report.if_all_last.share - finding.if_last.share:
            lines[-1] += " (another field must move too)"
        if finding.kind == BILLING:
            lines.append("  The x-anthropic-billing-header line is not for the model. Drop it, as the gateway does.")
    if len(report.findings) > 1:
        lines += ["", f"Reusable if all these fields came last: {report.if_all_last.share:.1%}"]
    if not report.findings:
        lines += ["", "Found no field that breaks sharing."]
    if report.untried:
        lines += ["", f"Rarer fields not tried: {report.untried:,}. Lint fewer templates at a time to see them."]
    return "\n".join(lines)


def _place(finding: "Finding") -> str:
    role, number = finding.site.role, finding.site.number
    if role in (TEXT, TOOLS):
        return f"the{role}"
    return f"message {number} ({printable(role[:60])})" if number else f"the {role} prompt"


def _quote(text: str) -> str:
    return f'"{printable(text)}"'
