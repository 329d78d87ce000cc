/** An ephemeral JetStream consumer. Messages are not acknowledged: the caller tracks the position to resume from. */
import type { ConsumerConfig } from '@nats-io/jetstream';
import type { Msg } from '@nats-io/transport-node';
import { createDeferred } from '../../base/async/deferred.ts';
import { MB } from '../../base/settings/units.ts';
import { loadDriver, type Session } from './connection.ts';

const MAX_FETCH_MESSAGES = 8192;
const MAX_FETCH_BYTES = 4 * MB;
const FETCH_TIMEOUT_MS = 1000;
/** The server deletes a consumer after this idle time. A reader that was slow, not dead, creates a new consumer. */
const CONSUMER_IDLE_TIMEOUT_NS = 30e9;

const createMissingMessageError = (actualSequence: number, expectedSequence: number) =>
  new Error(`a message was lost in transit (consumer sequence ${actualSequence}, expected ${expectedSequence})`);

export interface Delivery {
  /** Sequence number in the stream. */
  streamSequence: number;
  /** Sequence number among this consumer's messages. */
  consumerSequence: number;
  /** Number of messages that the consumer has yet to deliver. */
  pendingCount: number;
  message: Msg;
}

/** The reply subject is $JS.ACK.[domain.account.]stream.consumer.attempt.seq.delivery.time.pending. */
function parseDelivery(message: Msg): Delivery {
  const tokens = (message.reply as string).split('.');
  const sequenceIndex = tokens.length === 9 ? 5 : 7;
  return {
    streamSequence: Number(tokens[sequenceIndex]),
    consumerSequence: Number(tokens[sequenceIndex + 1]),
    pendingCount: Number(tokens[sequenceIndex + 3]),
    message,
  };
}

export class Cursor {
  private deliveredCount = 0;

  private constructor(
    private readonly session: Session,
    private readonly stream: string,
    private readonly consumerName: string,
    private readonly batchSize: number,
  ) {}

  static async open(session: Session, stream: string, config: Partial<ConsumerConfig>): Promise<Cursor> {
    const { AckPolicy, DeliverPolicy } = loadDriver().jetStream;
    const { name, config: effectiveConfig } = await session.manager.consumers.add(stream, {
      ...config,
      deliver_policy: config.opt_start_seq ? DeliverPolicy.StartSequence : DeliverPolicy.All,
      ack_policy: AckPolicy.None,
      inactive_threshold: CONSUMER_IDLE_TIMEOUT_NS,
      mem_storage: true,
      num_replicas: 1,
    });
    // A server configured with `max_request_batch` rejects larger fetches.
    return new Cursor(session, stream, name, Math.min(MAX_FETCH_MESSAGES, effectiveConfig.max_batch || Infinity));
  }

  /**
   * Fetches until `FETCH_TIMEOUT_MS` elapses, a size limit is reached or `onMessage` returns false. The client
   * library's `fetch` is not used because it accepts `max_messages` or `max_bytes`, but not both.
   */
  async fetchMessages(onMessage: (delivery: Delivery) => boolean): Promise<void> {
    const { connection } = this.session;
    const completion = createDeferred();
    const replySubject = loadDriver().transport.createInbox();
    const lastSequence = this.deliveredCount + this.batchSize;
    const endFetch = (error?: Error) => {
      subscription.unsubscribe();
      if (error) completion.reject(error);
      else completion.resolve();
    };
    const subscription = connection.subscribe(replySubject, {
      callback: (error, message) => {
        // A status message ends the request. If the consumer was deleted, `getPendingCount` reports the error.
        if (error || !message.reply) return endFetch(error ?? undefined);
        const delivery = parseDelivery(message);
        idleTimer.refresh();
        if (delivery.consumerSequence !== ++this.deliveredCount)
          endFetch(createMissingMessageError(delivery.consumerSequence, this.deliveredCount));
        else if (!onMessage(delivery) || this.deliveredCount === lastSequence) endFetch();
      },
    });
    const maxBytes = Math.max(MAX_FETCH_BYTES, 2 * (connection.info?.max_payload ?? 0));
    const request = JSON.stringify({ batch: this.batchSize, max_bytes: maxBytes, expires: FETCH_TIMEOUT_MS * 1e6 });
    connection.publish(`$JS.API.CONSUMER.MSG.NEXT.${this.stream}.${this.consumerName}`, request, {
      reply: replySubject,
    });
    const idleTimer = setTimeout(endFetch, 3 * FETCH_TIMEOUT_MS).unref();
    await completion.promise.finally(() => clearTimeout(idleTimer));
  }

  /** Returns the number of undelivered messages. Throws if a delivered message was not received. */
  async getPendingCount(): Promise<number> {
    const { num_pending, delivered } = await this.session.manager.consumers.info(this.stream, this.consumerName);
    if (delivered.consumer_seq !== this.deliveredCount)
      throw createMissingMessageError(delivered.consumer_seq, this.deliveredCount);
    return num_pending;
  }

  /** Ignores errors, because the server deletes the consumer after `CONSUMER_IDLE_TIMEOUT_NS` anyway. */
  async deleteConsumer(): Promise<void> {
    await this.session.manager.consumers.delete(this.stream, this.consumerName).catch(() => {});
  }
}
