/**
 * NATS sink. Tasks stage NDJSON in `state.storage`, and `commit` publishes the messages in order with unique IDs. A
 * retried commit skips the messages already in the stream, and the IDs deduplicate any that were still in flight.
 */
import { mkdirSync } from 'node:fs';
import type { StreamInfo } from '@nats-io/jetstream';
import { MillraceError } from '../../base/errors/errors.ts';
import { runFileOperation } from '../../base/errors/file-error.ts';
import { MB } from '../../base/settings/units.ts';
import type { FileWriter, StoredFile } from '../../files/file-system.ts';
import { getFileSystem, isS3, joinPath, readBlocks } from '../../files/file-systems.ts';
import { createRandomId } from '../../files/temp-directory.ts';
import type { OperatorNode, PlanNode, Sink } from '../../plan/node.ts';
import { type AsyncWriter, AsyncWriterOperator } from '../async-writer.ts';
import { JsonEncoder } from '../json/encoder.ts';
import { LF } from '../text/chunk.ts';
import { TextBuffer } from '../text/text-buffer.ts';
import type { Server, Session } from './connection.ts';
import { Cursor } from './cursor.ts';

interface NatsWriteHandle {
  id: string;
  folder: string;
  stream: string;
  maxMessageBytes: number;
}

/** The messages of one segment, as a byte range of a task's staging file. */
interface Part {
  segment: number;
  count: number;
  file: StoredFile;
}

interface NatsCommittable {
  parts: Part[];
  /** The stream's last sequence number before any of `parts` was published. */
  after: number;
}

/** Bytes reserved for headers, which count towards the message size limit. */
const HEADER_BYTES = 128;
const MAX_UNACKNOWLEDGED_MESSAGES = 1024;
const MAX_UNACKNOWLEDGED_BYTES = 4 * MB;

const getMessageId = ({ id }: NatsWriteHandle, index: number) => `${id}-${index}`;
const countMessages = (parts: Part[]) => parts.reduce((sum, { count }) => sum + count, 0);
const removeStagedFiles = ({ folder: directory }: NatsWriteHandle) => getFileSystem(directory).remove(directory);

async function isStaged(parts: Part[]): Promise<boolean> {
  const paths = [...new Set(parts.map(({ file }) => file.path))];
  return (await Promise.all(paths.map((path) => getFileSystem(path).stat(path)))).every(Boolean);
}

class StagingWriter implements AsyncWriter<unknown> {
  private readonly path: string;
  private readonly parts: Part[] = [];
  private readonly encoder = new JsonEncoder();
  private readonly text = new TextBuffer();
  private writer: FileWriter | undefined;
  private offset = 0;

  constructor(private readonly writeHandle: NatsWriteHandle) {
    this.path = joinPath(writeHandle.folder, createRandomId());
  }

  open(): void {}

  async write(records: unknown[], segment: number): Promise<void> {
    const { path, parts, text, offset } = this;
    for (const record of records) {
      const start = text.length;
      this.encoder.write([record], text);
      this.checkMessageSize(text.length - start - 1);
    }
    if (parts.at(-1)?.segment !== segment)
      parts.push({ segment, count: 0, file: { path, offset, size: 0, modifiedMs: 0 } });
    const part = parts[parts.length - 1];
    part.count += records.length;
    part.file.size += text.length;
    this.offset += text.length;
    this.writer ??= getFileSystem(path).create(path, { isDurable: true });
    await this.writer.write(text.takeBytes());
  }

  async finish(): Promise<Part[]> {
    await this.writer?.finish();
    return this.parts;
  }

  async abort(idle: Promise<void>): Promise<void> {
    await idle;
    await this.writer?.abort();
  }

  private checkMessageSize(messageBytes: number): void {
    const { stream, maxMessageBytes } = this.writeHandle;
    if (messageBytes <= maxMessageBytes) return;
    throw new MillraceError(
      'RECORD_TOO_LARGE',
      `writeNats received a record of ${messageBytes} bytes, expected at most ${maxMessageBytes} for the stream ${stream}.`,
      { hint: "Reduce the record size, or raise the server's max_payload and the stream's max_msg_size." },
    );
  }
}

/** Yields the staged messages, one array per block read. */
async function* readMessages(parts: Part[]): AsyncIterable<Buffer[]> {
  for (const { file } of parts) {
    let remainder = Buffer.alloc(0);
    for await (const block of readBlocks(file)) {
      const messages: Buffer[] = [];
      remainder = Buffer.concat([remainder, block]);
      for (let end = remainder.indexOf(LF); end >= 0; end = remainder.indexOf(LF)) {
        messages.push(remainder.subarray(0, end));
        remainder = remainder.subarray(end + 1);
      }
      yield messages;
    }
  }
}

/** Returns how many leading messages of `writeHandle` are already in the stream. */
async function countPublished(
  session: Session,
  subject: string,
  writeHandle: NatsWriteHandle,
  { after: afterSequence }: NatsCommittable,
): Promise<number> {
  const info = await session.manager.streams.info(writeHandle.stream);
  const { last_seq } = info.state;
  // A work-queue stream allows no read-only consumer, so only the message IDs prevent duplicates there.
  if (last_seq <= afterSequence || info.config.retention === 'workqueue') return 0;
  const config = { filter_subject: subject, opt_start_seq: afterSequence + 1, headers_only: true };
  const cursor = await Cursor.open(session, writeHandle.stream, config);
  let publishedCount = 0;
  let hasMore = true;
  while (hasMore && (await cursor.getPendingCount()) > 0) {
    await cursor.fetchMessages(({ message: { headers }, streamSequence, pendingCount }) => {
      if (headers?.get('Nats-Msg-Id') === getMessageId(writeHandle, publishedCount)) publishedCount++;
      hasMore = streamSequence < last_seq && pendingCount > 0;
      return hasMore;
    });
  }
  await cursor.deleteConsumer();
  return publishedCount;
}

function createNatsSink(server: Server, subject: string): Sink<NatsWriteHandle, Part[], NatsCommittable> {
  const action = `write to ${subject}`;

  async function findStream({ manager, connection }: Session) {
    const [stream] = await manager.streams.names(subject).next();
    if (stream === undefined)
      throw server.createError(
        action,
        'no stream matches the subject',
        'Check the subject, or create a stream with "nats stream add".',
      );
    const { max_msg_size, no_ack, sealed } = (await manager.streams.info(stream)).config;
    if (no_ack || sealed) {
      const cause = `the stream ${stream} ${sealed ? 'is sealed' : 'has no_ack set'}`;
      throw server.createError(action, cause, 'Write to a stream that has neither sealed nor no_ack set.');
    }
    const limitBytes = Math.min(connection.info?.max_payload ?? MB, max_msg_size > 0 ? max_msg_size : Infinity);
    return { stream, maxMessageBytes: Math.max(0, limitBytes - HEADER_BYTES) };
  }

  /** Throws if `parts` would exceed the limits of a `discard: 'new'` stream. Other streams drop old messages. */
  function checkCapacity({ config, state }: StreamInfo, parts: Part[]): void {
    const messageCount = countMessages(parts);
    const requiredBytes = parts.reduce(
      (sum, { file }) => sum + file.size,
      messageCount * (HEADER_BYTES + subject.length),
    );
    const requiredLimits = [
      ['max_msgs', state.messages + messageCount],
      ['max_bytes', state.bytes + requiredBytes],
      ['max_msgs_per_subject', config.discard_new_per_subject ? (state.subjects?.[subject] ?? 0) + messageCount : 0],
    ] as const;
    const exceededLimit = requiredLimits.find(([name, required]) => config[name] > 0 && required > config[name]);
    if (config.discard !== 'new' || !exceededLimit) return;
    const [limitName, requiredValue] = exceededLimit;
    throw server.createError(
      action,
      `the stream ${config.name} has no capacity for ${messageCount} more messages: ${limitName} is ${config[limitName]}, expected at least ${requiredValue}`,
      `Raise the stream's ${limitName}.`,
    );
  }

  async function publishMessages(
    session: Session,
    writeHandle: NatsWriteHandle,
    committable: NatsCommittable,
    onProgress: () => void,
  ): Promise<void> {
    const publishedCount = await countPublished(session, subject, writeHandle, committable);
    const acknowledgements: Promise<unknown>[] = [];
    let index = 0;
    let unacknowledgedBytes = 0;
    for await (const messages of readMessages(committable.parts)) {
      for (const message of messages) {
        if (index++ < publishedCount) continue;
        const acknowledgement = session.client.publish(subject, message, {
          msgID: getMessageId(writeHandle, index - 1),
        });
        acknowledgement.catch(() => {});
        unacknowledgedBytes += message.length;
        if (
          acknowledgements.push(acknowledgement) < MAX_UNACKNOWLEDGED_MESSAGES &&
          unacknowledgedBytes < MAX_UNACKNOWLEDGED_BYTES
        )
          continue;
        await Promise.all(acknowledgements.splice(0));
        unacknowledgedBytes = 0;
        onProgress();
      }
    }
    await Promise.all(acknowledgements);
  }

  /** Cached, so that a streaming run can open later write handles while the server is unavailable. */
  let streamDetails: Awaited<ReturnType<typeof findStream>> | undefined;

  return {
    target: `${server.address} subject ${JSON.stringify(subject)}`,
    getPaths: ({ folder: directory }) => [directory],
    async open(tempDirectory, commitSequence, storage) {
      if (!streamDetails || !commitSequence) streamDetails = await server.runInSession(action, findStream);
      const id = crypto.randomUUID();
      if (isS3(storage)) return { ...streamDetails, id, folder: joinPath(storage, 'nats', id) };
      runFileOperation(`write to ${storage}`, () => mkdirSync(storage, { recursive: true, mode: 0o700 }));
      return { ...streamDetails, id, folder: tempDirectory.createStagingDirectory(joinPath(storage, id)) };
    },
    async prepare(writeHandle, commitMessages) {
      const parts = commitMessages.flat().sort((a, b) => a.segment - b.segment);
      if (!(await isStaged(parts)))
        throw server.createError(
          action,
          `staged files are missing from ${writeHandle.folder}`,
          'Share state.storage among all workers.',
        );
      const info = await server.runWithRetries(action, ({ manager }) =>
        manager.streams.info(writeHandle.stream, { subjects_filter: subject }),
      );
      checkCapacity(info, parts);
      return { parts, after: info.state.last_seq };
    },
    async commit(writeHandle, committable) {
      // Staged files are deleted only after all messages are published, so a missing file means the commit completed.
      if (await isStaged(committable.parts))
        await server.runWithRetries(action, (session, onProgress) =>
          publishMessages(session, writeHandle, committable, onProgress),
        );
      await removeStagedFiles(writeHandle);
    },
    abort: removeStagedFiles,
  };
}

export function createNatsSinkNode(input: PlanNode, server: Server, subject: string): OperatorNode {
  return {
    kind: 'operator',
    name: `writeNats(${server.address}, ${subject})`,
    input,
    order: 'unspecified',
    sink: createNatsSink(server, subject),
    createOperator: (context) =>
      new AsyncWriterOperator(new StagingWriter(context.run.writeHandle as NatsWriteHandle), context),
  };
}
