/** Implements a reader's `onError`: rejects an invalid record, or fails after emitting the preceding records. */
import { MillraceError } from '../../base/errors/errors.ts';
import type { RunServices } from '../../plan/operator.ts';

export interface InvalidRecordOptions {
  /** With `'reject'`, an invalid record is written to the run's rejects file, and the run continues. */
  onError?: 'fail' | 'reject';
  /** The run fails once this reader has rejected more records than this, over all its files and tasks. */
  maxRejects?: number;
}

export interface InvalidLine {
  file: string;
  line: number;
  cause: string;
  hint: string;
  text: string;
}

export class InvalidLineHandler {
  /** The error that the reader must throw from its next `read` call. */
  failure: MillraceError | undefined;

  constructor(
    private readonly options: InvalidRecordOptions & { operator: string },
    private readonly run: RunServices,
    /** Overrides each line's `hint`, for input that the user cannot edit. */
    private readonly hint?: string,
  ) {}

  async handleInvalidLines(invalidLines: InvalidLine[]): Promise<void> {
    const { onError, operator, maxRejects = Infinity } = this.options;
    if (onError === 'reject') {
      const lines = invalidLines.map(({ file, line, cause, hint, text }) => ({
        operator,
        file,
        line,
        cause,
        hint: this.hint ?? hint,
        text,
      }));
      return this.run.rejectLines(lines, maxRejects);
    }
    const [{ file, line, cause, hint }] = invalidLines;
    this.failure = new MillraceError('BAD_RECORD', `${file}:${line}: ${cause}.`, { hint: this.hint ?? hint });
  }

  /** Reports records lost before they were read. With `onError: 'reject'`, records the loss and continues. */
  async handleDataLoss(file: string, cause: string, hint: string): Promise<void> {
    if (this.options.onError === 'reject') return this.handleInvalidLines([{ file, line: 0, cause, hint, text: '' }]);
    throw new MillraceError('BAD_INPUT', `${file}: ${cause}.`, {
      hint: `${hint} To continue without the lost records, resume with onError: 'reject'.`,
    });
  }
}
