import { stripVTControlCharacters } from 'node:util';

const MAX_CELL_LENGTH = 80;

/** Formats `value` as one line of at most `MAX_CELL_LENGTH` characters, without terminal control sequences. */
function formatCell(value: unknown): string {
  const text = stripVTControlCharacters(String(value ?? '-')).replace(/\p{Cc}+/gu, ' ');
  return text.length > MAX_CELL_LENGTH ? `${text.slice(0, MAX_CELL_LENGTH - 1)}…` : text;
}

export type Columns<Row> = Record<string, (row: Row) => unknown>;

export function formatTable<Row>(rows: Row[], columns: Columns<Row>): string {
  const lines = [
    Object.keys(columns),
    ...rows.map((row) => Object.values(columns).map((getValue) => formatCell(getValue(row)))),
  ];
  const widths = lines[0].map((_, columnIndex) =>
    lines.reduce((maxWidth, cells) => Math.max(maxWidth, cells[columnIndex].length), 0),
  );
  return lines
    .map((cells) =>
      cells
        .map((cell, columnIndex) => cell.padEnd(widths[columnIndex]))
        .join('  ')
        .trimEnd(),
    )
    .join('\n');
}
