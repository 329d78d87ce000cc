/**
 * Merges one edge's producers into a single stream for one consumer: every frame exactly once, in segment order if the
 * edge is ordered, with watermarks and barriers aligned. The stream ends normally only after every producer has ended.
 */

import { createDeferred } from '../base/async/deferred.ts';
import { createExponentialBackoff, Retrier } from '../base/async/retrier.ts';
import { getErrorMessage, isMillraceError, MillraceError } from '../base/errors/errors.ts';
import { formatDuration } from '../base/settings/units.ts';
import { SignalAligner } from '../base/signal-aligner.ts';
import {
  createCorruptPageError,
  type Frame,
  FrameKind,
  getFrameKind,
  getRawSize,
  readFrameNumber,
} from '../page/frame.ts';
import { type CreditOptions, type CreditRequest, FetchCredit } from './fetch-credit.ts';
import { type Backlog, type Connection, EMPTY_BACKLOG } from './protocol.ts';

export interface ClientOptions extends CreditOptions {
  connections: Connection[];
  /** Whether to read the producers in the order of their segments. */
  mergesSegments: boolean;
  retriesCorruption: boolean;
  maxErrorMs: number;
  /** `frame` counts against the buffer limit until `markProcessed` is called. */
  onFrame(frame: Frame, producer: number): void;
  onSignal: ConstructorParameters<typeof SignalAligner>[1];
  onError(error: unknown): void;
}

interface Producer {
  index: number;
  connection: Connection;
  token: number;
  /** The segment of the producer's next frames: -1 before its first segment marker, Infinity after its end. */
  segment: number;
  /** Total time that fetches waited for credit. Excluded from the error timeout, since it is not a producer failure. */
  queuedMs: number;
}

const INITIAL_BACKOFF_MS = 5;
const MAX_BACKOFF_MS = 1000;

/** Returns the timeout of one request. A long poll waits at most half of it, so a timeout indicates a failure. */
export const getRequestTimeoutMs = (maxErrorMs: number): number => Math.min(10_000, Math.max(1000, maxErrorMs));

export class ExchangeClient {
  private readonly credit: FetchCredit;
  private readonly aligner: SignalAligner;
  private readonly producers: Producer[];
  private lowestSegment = -1;
  private state: 'open' | 'released' | 'aborted' = 'open';

  constructor(private readonly options: ClientOptions) {
    this.credit = new FetchCredit(options);
    this.aligner = new SignalAligner(options.connections.length, options.onSignal);
    this.producers = options.connections.map((connection, index) => ({
      index,
      connection,
      token: 0,
      segment: -1,
      queuedMs: 0,
    }));
    for (const producer of this.producers) this.drainProducer(producer).catch((error) => this.handleFailure(error));
  }

  get bufferedBytes(): number {
    return this.credit.bufferedBytes;
  }

  markProcessed(bytes: number): void {
    this.credit.markProcessed(bytes);
  }

  /** Stops consuming and notifies the producers, so that they free this consumer's frames and may stop. */
  release(): void {
    if (this.state !== 'open') return;
    this.state = 'released';
    this.credit.close();
    for (const producer of this.producers) {
      if (producer.segment < Infinity) this.releaseOutputBuffer(producer).catch((error) => this.handleFailure(error));
    }
  }

  /** Stops without notifying the producers, because the run has ended. */
  abort(): void {
    this.state = 'aborted';
    this.credit.close();
  }

  private async drainProducer(producer: Producer): Promise<void> {
    let backlog = EMPTY_BACKLOG;
    const isActive = () => this.state === 'open' && producer.segment < Infinity;
    // Only received frames extend the retry deadline. If polls did, a persistently corrupt page would never fail.
    const fetchNext = async () => {
      const knownBacklog = backlog;
      backlog = EMPTY_BACKLOG;
      const pendingBacklog =
        knownBacklog.bytes > 0
          ? knownBacklog
          : await this.pollBacklog(producer, getRequestTimeoutMs(this.options.maxErrorMs) / 2);
      if (pendingBacklog.bytes > 0 && isActive())
        backlog = await this.fetchFrames(producer, pendingBacklog, knownBacklog.bytes > 0);
    };
    while (isActive()) await this.runWithRetry(producer, fetchNext, isActive);
    if (producer.segment === Infinity) await this.releaseOutputBuffer(producer);
  }

  private pollBacklog({ connection, token }: Producer, waitMs: number): Promise<Backlog> {
    return connection.requestFrames({ token, allowance: 0, waitMs }, (frame) => {
      throw createCorruptPageError(
        `a poll (allowance=0) returned a frame of ${getRawSize(frame)} bytes, expected none`,
      );
    });
  }

  private async fetchFrames(producer: Producer, backlog: Backlog, hasPendingAck: boolean): Promise<Backlog> {
    const granted = createDeferred<number>();
    let isWaiting = true;
    const creditRequest: CreditRequest = {
      backlog,
      isRemote: producer.connection.isRemote,
      isEligible: () => this.aligner.isReadable(producer.index) && producer.segment <= this.lowestSegment,
      onGranted(allowance) {
        isWaiting = false;
        granted.resolve(allowance);
      },
    };
    this.credit.requestCredit(creditRequest);
    // Acknowledge the received frames while waiting for credit, so that the output buffer can free them.
    if (isWaiting && hasPendingAck) this.pollBacklog(producer, 0).catch(() => {});
    const requestedAtMs = performance.now();
    const allowance = await granted.promise;
    producer.queuedMs += performance.now() - requestedAtMs;
    let receivedBytes = 0;
    try {
      return await producer.connection.requestFrames({ token: producer.token, allowance, waitMs: 0 }, (frame) => {
        const bytes = getRawSize(frame);
        if (receivedBytes + bytes > allowance)
          throw createCorruptPageError(
            `the response has ${receivedBytes + bytes} bytes, which exceeds allowance=${allowance}`,
          );
        receivedBytes += bytes;
        producer.token++;
        this.acceptFrame(producer, frame, bytes);
      });
    } finally {
      this.credit.finishFetch(creditRequest, allowance, receivedBytes);
    }
  }

  private acceptFrame(producer: Producer, frame: Frame, bytes: number): void {
    const kind = getFrameKind(frame);
    const isControlFrame =
      kind === FrameKind.watermark ||
      kind === FrameKind.barrier ||
      (kind === FrameKind.segment && this.options.mergesSegments);
    this.credit.markReceived(bytes, !isControlFrame && this.state === 'open');
    this.options.stats.rawBytes += bytes;
    if (this.state !== 'open') return;
    if (!isControlFrame) this.options.onFrame(frame, producer.index);
    else if (kind === FrameKind.barrier) this.aligner.receiveBarrier(producer.index, readFrameNumber(frame));
    else if (kind === FrameKind.segment) this.enterSegment(producer, readFrameNumber(frame));
    else {
      if (readFrameNumber(frame) === Infinity) this.enterSegment(producer, Infinity);
      this.aligner.advanceWatermark(producer.index, readFrameNumber(frame));
    }
  }

  private enterSegment(producer: Producer, segment: number): void {
    producer.segment = segment;
    this.lowestSegment = Math.min(...this.producers.map((candidate) => candidate.segment));
  }

  private releaseOutputBuffer(producer: Producer): Promise<void> {
    return this.runWithRetry(
      producer,
      () => producer.connection.release(),
      () => this.state !== 'aborted',
    );
  }

  /** Retries `operation` with back-off until it succeeds or makes no progress for `exchange.max-error-duration`. */
  private runWithRetry(producer: Producer, operation: () => Promise<void>, isActive: () => boolean): Promise<void> {
    const { maxErrorMs, retriesCorruption, stats } = this.options;
    const isCorrupt = (error: unknown) => isMillraceError(error, 'CORRUPT_PAGE');
    const retrier = new Retrier({
      isRetryable: (error) => !isMillraceError(error) || (retriesCorruption && isCorrupt(error)),
      getDelayMs: createExponentialBackoff(INITIAL_BACKOFF_MS, MAX_BACKOFF_MS),
      timeoutMs: maxErrorMs,
      getTimeMs: () => performance.now() - producer.queuedMs,
      createLimitError: (error) => this.createUnreachableError(producer, error),
      onRetry: (error) => isCorrupt(error) && stats.integrityRetries++,
    });
    let lastFailureToken = producer.token;
    return retrier.run(async () => {
      try {
        if (isActive()) await operation();
      } catch (error) {
        if (producer.token !== lastFailureToken) retrier.reset();
        lastFailureToken = producer.token;
        if (isActive()) throw error;
      }
    });
  }

  private createUnreachableError({ connection }: Producer, cause: unknown): MillraceError {
    const timeoutText = formatDuration(this.options.maxErrorMs);
    return new MillraceError(
      'EXCHANGE_FAILED',
      `Reading from ${connection.description} made no progress within exchange.max-error-duration (${timeoutText}): ${getErrorMessage(cause)}`,
      {
        hint: "Check the producer's worker and the network. To retry for longer, increase exchange.max-error-duration.",
        cause,
      },
    );
  }

  private handleFailure(error: unknown): void {
    if (this.state === 'aborted') return;
    this.abort();
    this.options.onError(error);
  }
}
