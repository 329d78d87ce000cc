/** The `millrace/nats` entry point: JetStream connectors. The client loads only when a run connects. */
import type { OperatorFunction } from 'rxjs';
import { Server } from '../src/connectors/nats/connection.ts';
import { createNatsSinkNode } from '../src/connectors/nats/sink.ts';
import { createNatsSource } from '../src/connectors/nats/source.ts';
import type { FromNatsOptions } from '../src/connectors/nats/source-options.ts';
import { checkArgument, checkOptions } from './checks.ts';
import { Flow, NODE } from './flow.ts';
import { checkInvalidRecordOptions, createSourceFlow, from } from './sources.ts';

export type { FromNatsOptions };

export interface WriteNatsOptions {
  /** A subject that a JetStream stream captures, without wildcards. */
  subject: string;
}

/** Names are written into NATS protocol lines, where whitespace is a delimiter. */
const isName = (value: unknown): boolean => typeof value === 'string' && /^[^\s\p{Cc}.*>]{1,255}$/u.test(value);

function isSubject(value: unknown, wildcards: string[] = []): boolean {
  if (typeof value !== 'string' || value.length > 1024 || value.includes('>.')) return false;
  return value.split('.').every((token) => isName(token) || wildcards.includes(token));
}

/** Unbounded source that emits each message of a stream as parsed JSON, starting at the oldest message. */
export function fromNats<T = unknown>(url: string, options: FromNatsOptions): Flow<T> {
  const server = new Server(url, 'fromNats');
  checkOptions(options, ['stream', 'subject', 'onError', 'maxRejects'], 'fromNats');
  const { stream, subject } = options;
  checkArgument(
    isName(stream),
    "fromNats's stream",
    stream,
    'a stream name of 1 to 255 characters, without whitespace, ".", "*" or ">"',
  );
  const isFilter = subject === undefined || isSubject(subject, ['*', '>']);
  checkArgument(isFilter, "fromNats's subject", subject, "a subject such as 'orders.eu' or 'orders.>'");
  checkInvalidRecordOptions(options, 'fromNats');
  const name = `fromNats(${server.address}, ${stream}${subject ? `, ${subject}` : ''})`;
  return createSourceFlow(name, createNatsSource<T>(server, options));
}

/** Publishes each record as a JSON message, when the run or its checkpoint commits. */
export function writeNats<T>(url: string, options: WriteNatsOptions): OperatorFunction<T, never> {
  const server = new Server(url, 'writeNats');
  checkOptions(options, ['subject'], 'writeNats');
  const { subject } = options;
  checkArgument(isSubject(subject), "writeNats's subject", subject, "a subject without wildcards, such as 'orders.eu'");
  return (source) => new Flow(createNatsSinkNode(from(source)[NODE], server, subject));
}
