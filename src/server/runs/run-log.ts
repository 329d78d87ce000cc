/** Writes a run's log in batches. If the buffer overflows, drops text and logs how much was dropped. */

import { Mutex } from '../../base/async/mutex.ts';
import { formatCount, KB, MB } from '../../base/settings/units.ts';
import { ChunkStore, EMPTY_TAIL, type Tail } from '../../store/chunk-store.ts';
import type { SessionContext } from '../context.ts';

const FLUSH_DELAY_MS = 100;
const FLUSH_THRESHOLD_LENGTH = 64 * KB;
const MAX_BUFFERED_LENGTH = 4 * MB;

export class RunLog {
  private readonly store: ChunkStore;
  private readonly writeMutex = new Mutex();
  private tail: Tail | undefined;
  private bufferedText = '';
  private droppedLength = 0;
  private timer: NodeJS.Timeout | undefined;
  private isClosed = false;

  constructor(
    private readonly context: SessionContext,
    private readonly runId: string,
    isNew: boolean,
  ) {
    this.store = new ChunkStore(context.db, runId, 'log');
    this.tail = isNew ? EMPTY_TAIL : undefined;
  }

  readonly write = (text: string): void => {
    if (this.isClosed) return;
    if (this.droppedLength > 0 || this.bufferedText.length > MAX_BUFFERED_LENGTH) this.droppedLength += text.length;
    else this.bufferedText += text;
    if (this.bufferedText.length >= FLUSH_THRESHOLD_LENGTH && this.writeMutex.pendingCount === 0)
      this.context.runInBackground(this.flush());
    this.timer ??= setTimeout(() => {
      this.timer = undefined;
      this.context.runInBackground(this.flush());
    }, FLUSH_DELAY_MS);
  };

  /** Writes a line that the server generated. */
  readonly writeLine = (line: string): void => this.write(`${line}\n`);

  close(): Promise<void> {
    this.isClosed = true;
    clearTimeout(this.timer);
    return this.flush();
  }

  private flush(): Promise<void> {
    return this.writeMutex.runExclusive(async () => {
      const text = this.drainLines();
      if (text === '') return;
      this.tail ??= await this.store.readTail();
      this.tail = await this.store.append(this.tail, Buffer.from(text), this.context.limits.logBytes);
      this.context.watchers.notifyWatchers(this.runId);
    });
  }

  /** Removes and returns the buffered lines. Keeps a partial line unless it is too long or cannot be completed. */
  private drainLines(): string {
    const { bufferedText, droppedLength } = this;
    const endIndex = bufferedText.lastIndexOf('\n') + 1;
    const partialLine = bufferedText.slice(endIndex);
    const flushesPartialLine = this.isClosed || droppedLength > 0 || partialLine.length >= FLUSH_THRESHOLD_LENGTH;
    this.bufferedText = flushesPartialLine ? '' : partialLine;
    this.droppedLength = 0;
    const dropNotice =
      droppedLength > 0
        ? `[${droppedLength} characters were dropped: the log buffer exceeded its limit of ${formatCount(MAX_BUFFERED_LENGTH)} characters.]\n`
        : '';
    return bufferedText.slice(0, endIndex) + (flushesPartialLine && partialLine ? `${partialLine}\n` : '') + dropNotice;
  }
}
