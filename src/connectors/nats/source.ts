/** Reads a JetStream stream in order. The position is a sequence number stored in the checkpoint, not on the server. */
import type { JetStreamApiError, StreamState } from '@nats-io/jetstream';
import { createDeferred } from '../../base/async/deferred.ts';
import { getErrorMessage, inspectValue } from '../../base/errors/errors.ts';
import type { OpenContext, Reader, Source } from '../../plan/node.ts';
import type { Lag } from '../../plan/stats.ts';
import { type InvalidLine, InvalidLineHandler } from '../text/invalid-line-handler.ts';
import type { Server, Session } from './connection.ts';
import { Cursor, type Delivery } from './cursor.ts';
import type { FromNatsOptions } from './source-options.ts';

interface NatsPosition {
  /** The stream's creation time, which distinguishes it from a recreated stream with the same name. */
  created: string;
  /** The stream's last sequence number when the run started. Gaps up to this number are not data loss. */
  startedAt: number;
  /** The first unread sequence number. If undefined, reading starts at the oldest message. */
  next?: number;
}

/** A message (`data`), a range of lost messages (`firstLostSequence`), or only an advance of the position. */
type QueueEntry = { nextSequence: number; data?: Uint8Array; firstLostSequence?: number };

const BATCH_RECORDS = 1024;
/** The JetStream API error code for a `filter_subject` outside the stream's subjects. */
const FILTER_NOT_SUBSET_CODE = 10093;
const decoder = new TextDecoder('utf-8', { fatal: true });

class NatsReader<T> implements Reader<T> {
  private readonly invalidLines: InvalidLineHandler;
  private readonly closeController = new AbortController();
  private readonly address: string;
  /** Next sequence number to fetch. Ahead of `currentPosition.next` by the entries in `queue`. */
  private nextFetchSequence: number | undefined;
  private readonly queue: QueueEntry[] = [];
  private pendingCount = 0;
  private entryQueued = createDeferred();
  private queueDrained = createDeferred();
  private failure: { error: unknown } | undefined;

  constructor(
    private readonly server: Server,
    private readonly options: FromNatsOptions,
    private currentPosition: NatsPosition,
    context: OpenContext,
  ) {
    this.invalidLines = new InvalidLineHandler({ ...options, operator: 'fromNats' }, context.run);
    this.address = `${server.address}/${options.stream}`;
    this.nextFetchSequence = currentPosition.next;
    server
      .runWithRetries(`read ${options.stream}`, (...args) => this.runFetchLoop(...args), this.closeController.signal)
      .catch((error) => {
        this.failure = { error };
        this.entryQueued.resolve();
      });
  }

  read(): T[] | 'end' | Promise<T[]> {
    if (this.closeController.signal.aborted) return 'end';
    if (this.invalidLines.failure) throw this.invalidLines.failure;
    if (this.queue.length > 0) return this.parseMessages();
    if (this.failure) throw this.failure.error;
    this.queueDrained.resolve();
    this.entryQueued = createDeferred();
    return this.entryQueued.promise.then(() => []);
  }

  getPosition(): NatsPosition {
    return this.currentPosition;
  }

  getLag(): Lag {
    return { records: this.pendingCount + this.queue.length };
  }

  close(): void {
    this.closeController.abort();
    this.entryQueued.resolve();
    this.queueDrained.resolve();
  }

  private parseMessages(): T[] | Promise<T[]> {
    const records: T[] = [];
    const invalidLines: InvalidLine[] = [];
    let consumedCount = 0;
    for (const { nextSequence, data, firstLostSequence } of this.queue) {
      if (consumedCount === BATCH_RECORDS || (firstLostSequence !== undefined && consumedCount > 0)) break;
      if (firstLostSequence !== undefined) return this.reportLostMessages(firstLostSequence, nextSequence);
      try {
        if (data) records.push(JSON.parse(decoder.decode(data)));
      } catch (error) {
        const cause = `this message is not valid JSON: ${getErrorMessage(error)}`;
        const hint = "Each message must contain one JSON value. To skip this message, resume with onError: 'reject'.";
        invalidLines.push({
          file: this.address,
          line: nextSequence - 1,
          cause,
          hint,
          text: Buffer.from(data ?? []).toString(),
        });
        if (this.options.onError !== 'reject') break;
      }
      consumedCount++;
    }
    if (consumedCount > 0)
      this.currentPosition = {
        ...this.currentPosition,
        next: this.queue.splice(0, consumedCount)[consumedCount - 1].nextSequence,
      };
    return invalidLines.length > 0 ? this.invalidLines.handleInvalidLines(invalidLines).then(() => records) : records;
  }

  private async reportLostMessages(firstLostSequence: number, nextSequence: number): Promise<T[]> {
    const cause = `messages ${firstLostSequence} to ${nextSequence - 1} were removed before they were read`;
    await this.invalidLines.handleDataLoss(
      this.address,
      cause,
      "Raise the stream's retention limits (max_age, max_msgs, max_bytes).",
    );
    this.queue.shift();
    this.currentPosition = { ...this.currentPosition, next: nextSequence };
    return [];
  }

  private enqueueEntry(entry: QueueEntry): void {
    this.queue.push(entry);
    this.nextFetchSequence = entry.nextSequence;
    this.entryQueued.resolve();
  }

  /** Queues a data loss entry for any unfetched messages before `oldestSequence`, which the server has deleted. */
  private recordLostRange(oldestSequence: number): void {
    if (this.nextFetchSequence !== undefined && oldestSequence > this.nextFetchSequence)
      this.enqueueEntry({ nextSequence: oldestSequence, firstLostSequence: this.nextFetchSequence });
  }

  private async getStreamState({ manager }: Session): Promise<StreamState> {
    const { stream } = this.options;
    const { state, created } = await manager.streams.info(stream);
    if (created === this.currentPosition.created && state.last_seq + 1 >= (this.nextFetchSequence ?? 0)) return state;
    throw this.server.createError(
      `read ${stream}`,
      created === this.currentPosition.created
        ? `the stream has lost its latest messages (last sequence ${state.last_seq}, expected at least ${(this.nextFetchSequence ?? 0) - 1})`
        : `the stream has been deleted and recreated (creation time ${created}, expected ${this.currentPosition.created})`,
      'Start a new run, which reads the stream from the beginning.',
    );
  }

  private async openCursor(session: Session): Promise<Cursor> {
    const { stream, subject } = this.options;
    try {
      return await Cursor.open(session, stream, { filter_subject: subject, opt_start_seq: this.nextFetchSequence });
    } catch (error) {
      if ((error as JetStreamApiError).code !== FILTER_NOT_SUBSET_CODE) throw error;
      const { subjects } = (await session.manager.streams.info(stream)).config;
      throw this.server.createError(
        `read ${stream}`,
        `subject is ${inspectValue(subject)}, expected a subset of the stream's subjects ${inspectValue(subjects)}`,
        "Change or omit the subject option, or add the subject to the stream's subjects.",
      );
    }
  }

  /** At most one fetched batch is queued: the next fetch waits until `queue` is drained. */
  private async runFetchLoop(session: Session, onProgress: () => void): Promise<void> {
    this.recordLostRange((await this.getStreamState(session)).first_seq);
    const cursor = await this.openCursor(session);
    while (!this.closeController.signal.aborted) {
      const { last_seq } = await this.getStreamState(session);
      this.pendingCount = await cursor.getPendingCount();
      const isCaughtUp = this.pendingCount === 0;
      this.recordLostRange((await this.getStreamState(session)).first_seq);
      // Advance past messages on other subjects, so that their expiry is not reported as data loss.
      if (isCaughtUp && last_seq >= (this.nextFetchSequence ?? 0)) this.enqueueEntry({ nextSequence: last_seq + 1 });
      onProgress();
      await this.fetchBatch(session, cursor);
      this.queueDrained = createDeferred();
      if (this.queue.length > 0 && !this.closeController.signal.aborted) await this.queueDrained.promise;
    }
  }

  /** Buffers messages after a sequence gap until the stream state is checked: other subjects also cause gaps. */
  private async fetchBatch(session: Session, cursor: Cursor): Promise<void> {
    const bufferedDeliveries: Delivery[] = [];
    let gapCheck: Promise<void> | undefined;
    const checkGaps = async () => {
      while (bufferedDeliveries.length > 0) {
        const deliveries = bufferedDeliveries.splice(0);
        const { first_seq } = await this.getStreamState(session);
        if (session.connection.isClosed()) return;
        for (const delivery of deliveries) this.acceptDelivery(delivery, first_seq);
      }
      gapCheck = undefined;
    };
    await cursor.fetchMessages((delivery) => {
      if (session.connection.isClosed()) return false;
      if (!gapCheck && delivery.streamSequence <= (this.nextFetchSequence ?? Infinity))
        this.acceptDelivery(delivery, 0);
      else {
        bufferedDeliveries.push(delivery);
        gapCheck ??= checkGaps();
        gapCheck.catch(() => {});
      }
      return true;
    });
    await gapCheck;
  }

  private acceptDelivery({ streamSequence, pendingCount, message: { data } }: Delivery, oldestSequence: number): void {
    if (streamSequence < (this.nextFetchSequence ?? 0)) return;
    const isGapLost = this.options.subject === undefined && streamSequence - 1 > this.currentPosition.startedAt;
    this.recordLostRange(isGapLost ? streamSequence : Math.min(streamSequence, oldestSequence));
    this.pendingCount = pendingCount;
    this.enqueueEntry({ nextSequence: streamSequence + 1, data });
  }
}

export function createNatsSource<T>(server: Server, options: FromNatsOptions): Source<T, NatsPosition> {
  const action = `read ${options.stream}`;
  return {
    isReplayable: true,
    isUnbounded: true,
    async listSplits() {
      const { config, state, created } = await server.runInSession(action, ({ manager }) =>
        manager.streams.info(options.stream),
      );
      if (config.retention === 'limits') return { splits: 1, details: { created, startedAt: state.last_seq } };
      throw server.createError(
        action,
        `the stream's retention is ${config.retention}, expected limits: recovery must be able to replay messages`,
        'Read a stream whose retention is limits. That stream can use this stream as its source.',
      );
    },
    open: (initialPosition, _split, context) =>
      new NatsReader(server, options, (context.position as NatsPosition) ?? initialPosition, context),
  };
}
