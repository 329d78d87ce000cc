import { inspectValue } from '../base/errors/errors.ts';
import type { RejectedRecord } from '../plan/limits.ts';
import { JsonEncoder } from './json/encoder.ts';
import { TextBuffer } from './text/text-buffer.ts';

/** Formats a rejects file line, with `error` before the long fields. A non-JSON record is written by `inspectValue`. */
export function formatRejectLine(stage: number, reject: RejectedRecord): string {
  const { operator, error, attempts, ...details } = reject;
  const buffer = new TextBuffer();
  try {
    new JsonEncoder().write([{ stage, operator, error, attempts, ...details }], buffer);
    return buffer.takeBytes().toString();
  } catch {
    return formatRejectLine(stage, { ...reject, record: inspectValue(reject.record) });
  }
}
