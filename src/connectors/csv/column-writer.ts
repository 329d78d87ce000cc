/** Writes CSV directly from columnar data, without allocating objects. Supports only numbers and unquoted ASCII. */
import type { Shape } from '../../page/shape.ts';
import type { ShapeCode, ShapedColumns } from '../../page/shape-code.ts';
import { LF } from '../text/chunk.ts';
import { TextBuffer, UnwritableValue } from '../text/text-buffer.ts';
import { isBlankRow } from './row.ts';

const COMMA = 44;
const KINDS: Shape[] = ['int', 'float', 'string'];
const [INT, FLOAT] = KINDS.keys();
/** Matches characters that require quoting or a multi-byte UTF-8 sequence. */
const NEEDS_QUOTES_OR_UTF8 = /[",\r\n\u0080-\uffff]/;

const textBuffer = new TextBuffer();

/** Returns each column's index in `KINDS`, or undefined unless the shape has exactly the fields `names`, in order. */
export function getColumnKinds({ json }: ShapeCode, names: readonly string[]): Uint8Array | undefined {
  const shape: Shape = JSON.parse(json);
  const fields = typeof shape === 'object' && 'fields' in shape ? shape.fields : [];
  const matchesColumns = fields.every(([name, kind], i) => name === names[i] && KINDS.includes(kind));
  if (!matchesColumns || fields.length === 0 || fields.length !== names.length) return undefined;
  return Uint8Array.from(fields, ([, kind]) => KINDS.indexOf(kind));
}

function copyText(from: number, to: number, out: TextBuffer): void {
  out.ensureCapacity(to - from + 4);
  const source = textBuffer.view;
  const { view, length } = out;
  for (let i = 0; i < to - from; i += 4) view.setInt32(length + i, source.getInt32(from + i, true), true);
  out.length = length + to - from;
}

function writeRows({ count, ints, floats, ends }: ShapedColumns, kinds: Uint8Array, out: TextBuffer): boolean {
  for (let row = 0, stringIndex = 0; row < count; row++) {
    const start = out.length;
    for (let column = 0, intIndex = row, floatIndex = row; column < kinds.length; column++) {
      if (kinds[column] === INT) {
        out.writeNumber(ints[intIndex]);
        intIndex += count;
      } else if (kinds[column] === FLOAT) {
        out.writeNumber(floats[floatIndex]);
        floatIndex += count;
      } else copyText(ends[stringIndex], ends[++stringIndex], out);
      out.writeByte(COMMA);
    }
    out.bytes[out.length - 1] = LF;
    if (isBlankRow(out.bytes, start, COMMA)) return false;
  }
  return true;
}

/** Writes all rows and returns true, or writes nothing and returns false. */
export function writeColumns(columns: ShapedColumns, kinds: Uint8Array, out: TextBuffer): boolean {
  if (NEEDS_QUOTES_OR_UTF8.test(columns.text)) return false;
  textBuffer.length = 0;
  textBuffer.ensureCapacity(columns.text.length + 4);
  textBuffer.bytes.write(columns.text, 'latin1');
  const start = out.length;
  try {
    if (writeRows(columns, kinds, out)) return true;
  } catch (error) {
    if (!(error instanceof UnwritableValue)) throw error;
  }
  out.length = start;
  return false;
}
