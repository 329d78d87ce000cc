/** Aligns all parts of a CSV sink to the same columns. Parts differ only if their records have different fields. */
import type { Table } from '../text/text-buffer.ts';

export const mergeColumns = (tables: Table[]): string[] => [...new Set(tables.flatMap(({ columns }) => columns))];

export const isAligned = (table: Table, columns: string[]): boolean =>
  table.isWhole && columns.every((name, index) => name === table.columns[index]);

/** Reorders `CsvEncoder` output from `partColumns` to `columns`. Cells are copied verbatim, including quotes. */
export async function* realignRows(
  blocks: AsyncIterable<Buffer>,
  partColumns: string[],
  columns: string[],
): AsyncIterable<Buffer> {
  const indexes = new Map(partColumns.map((name, index) => [name, index]));
  const sourceIndexes = columns.map((name) => indexes.get(name) ?? -1);
  let cells: string[] = [];
  let partialCell = '';
  let isQuoted = false;
  for await (const block of blocks) {
    const text = block.toString('latin1');
    let rows = '';
    let start = 0;
    for (let offset = 0; offset < text.length; offset++) {
      const character = text[offset];
      if (character === '"') isQuoted = !isQuoted;
      if (isQuoted || (character !== ',' && character !== '\n')) continue;
      cells.push(partialCell + text.slice(start, offset));
      partialCell = '';
      start = offset + 1;
      if (character === ',') continue;
      const row = sourceIndexes.map((sourceIndex) => cells[sourceIndex]).join(',');
      // Write a quoted empty cell, because CSV readers skip blank rows.
      rows += partColumns.length === 0 ? `""${row}\n` : `${row}\n`;
      cells = [];
    }
    partialCell += text.slice(start);
    yield Buffer.from(rows, 'latin1');
  }
}
