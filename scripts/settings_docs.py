"""Writes .env.example and the tables of docs/reference/settings.md from adflow/settings.py."""

import re
from pathlib import Path

from adflow.settings import Settings

ROOT = Path(__file__).parent.parent
MARK = "<!-- From here on, written by scripts/settings_docs.py. -->\n"

# Each heading, by the first setting under it.
_HEADINGS = {
    "kafka": "Kafka",
    "schema_registry": "Schema registry",
    "jobs": "All jobs",
    "click_topic": "Clicks",
    "impression_topic": "Impressions and conversions",
    "search_topic": "Searches",
    "measurement_topic": "Enrichment",
    "action_topic": "Sessions",
    "redis_url": "Outputs",
    "url": "The worker and the commands",
}
# The four settings that every input has. The page explains those of clicks, and only names the others.
_OTHER_LAYOUT = re.compile(r"(ADFLOW_(?!CLICK|TIME|LOG)[A-Z]+)_(FIELDS|WHERE|UNWRAP|FORMAT)")


def _settings():
    for name, field in Settings.model_fields.items():
        default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
        text = "" if default is None else str(default).lower() if isinstance(default, bool) else str(default)
        yield _HEADINGS.get(name), f"ADFLOW_{name.upper()}", text, field.description


def env_example():
    text = "# Copy to .env and uncomment what you change. The values shown are the defaults.\n"
    for heading, variable, default, description in _settings():
        text += f"\n## {heading}\n" if heading else ""
        text += f"\n# {description}\n#{variable}={default}\n"
    return text


def settings_page():
    text = (ROOT / "docs/reference/settings.md").read_text().partition(MARK)[0] + MARK
    for heading, variable, default, description in _settings():
        text += f"\n## {heading}\n\n| Variable | Default | Meaning |\n|---|---|---|\n" if heading else ""
        if layout := _OTHER_LAYOUT.fullmatch(variable):
            if layout[2] == "FIELDS":
                names = ", ".join(f"`{layout[1]}_{part}`" for part in ("FIELDS", "WHERE", "UNWRAP", "FORMAT"))
                text += f"| {names} |  | As for clicks. |\n"
            continue
        text += f"| `{variable}` | {f'`{default}`' if default else ''} | {description} |\n"
    return text


if __name__ == "__main__":
    (ROOT / ".env.example").write_text(env_example())
    (ROOT / "docs/reference/settings.md").write_text(settings_page())
