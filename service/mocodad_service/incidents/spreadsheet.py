"""Formats a filtered list of incidents as CSV."""

import csv
import io
from collections.abc import AsyncIterator, Iterable

from mocodad.spreadsheets import escape_formula
from mocodad_service.protocol.incidents import Incident, IncidentFilter
from mocodad_service.store.incidents import IncidentRepository

_COLUMNS = [name for name, field in Incident.model_fields.items() if not field.exclude]
_PAGE_SIZE = 1000


def _format_rows(rows: Iterable[Iterable[object]]) -> str:
    """Every text is quoted, so that no other separator in it begins a cell."""
    buffer = io.StringIO()
    csv.writer(buffer, quoting=csv.QUOTE_STRINGS).writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return buffer.getvalue()


async def iter_csv_chunks(
    repository: IncidentRepository, incident_filter: IncidentFilter
) -> AsyncIterator[str]:
    """Yield every matching incident, a page at a time. The first chunk has the header too."""
    header, cursor = ",".join(_COLUMNS) + "\r\n", incident_filter.cursor
    while header or cursor:
        query = incident_filter.model_copy(update={"cursor": cursor, "limit": _PAGE_SIZE})
        incidents, cursor = await repository.list_page(query)
        yield header + _format_rows(item.model_dump(mode="json").values() for item in incidents)
        header = ""
