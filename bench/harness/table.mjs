/** Formats a section as a Markdown table, padded so that the columns also align in a terminal. */
export function formatMarkdownTable({ columns, rows }) {
  const headings = Object.keys(columns);
  const formatCells = (row) =>
    row.error ? [row.name, '**failed**'] : Object.values(columns).map((formatCell) => String(formatCell(row)));
  const body = rows.map(formatCells);
  const widths = headings.map((heading, i) => Math.max(3, heading.length, ...body.map((row) => row[i]?.length ?? 0)));
  return [headings, widths.map((width) => '-'.repeat(width)), ...body]
    .map((cells) => `| ${widths.map((width, i) => (cells[i] ?? '').padEnd(width)).join(' | ')} |`)
    .join('\n');
}
