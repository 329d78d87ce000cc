/** Terminates a flow without a sink: encodes records in parallel, orders them, and delivers them with backpressure. */
import { estimateBytes } from '../base/memory.ts';
import { KB, MB } from '../base/settings/units.ts';
import { PageEncoder } from '../page/page-encoder.ts';
import type { ResultChunk, ResultFormat } from '../plan/job.ts';
import type { OperatorNode, PlanNode } from '../plan/node.ts';
import type { Operator, OperatorContext, PullResult } from '../plan/operator.ts';
import { JsonEncoder } from './json/encoder.ts';
import { TextBuffer } from './text/text-buffer.ts';

/** Maximum bytes of results that one task may have sent but the consumer has not yet accepted. */
const MAX_IN_FLIGHT_BYTES = 4 * MB;
const MESSAGE_OVERHEAD_BYTES = 256;
const COALESCE_BYTES = 256 * KB;

function createChunkEncoder(
  format: 'pages' | 'ndjson',
  { settings }: OperatorContext,
): (records: unknown[]) => ResultChunk[] {
  if (format === 'pages') {
    const pageEncoder = new PageEncoder(settings['record.max-size']);
    return (records) =>
      pageEncoder.encode(records).map((content, i) => ({ count: i === 0 ? records.length : 0, content }));
  }
  const jsonEncoder = new JsonEncoder();
  const buffer = new TextBuffer();
  return (records) => {
    jsonEncoder.write(records, buffer);
    return [{ count: records.length, content: new Uint8Array(buffer.takeBytes()) }];
  };
}

class EncodeOperator implements Operator<unknown, ResultChunk> {
  private chunks: ResultChunk[] = [];

  constructor(private readonly encodeChunks: (records: unknown[]) => ResultChunk[]) {}

  push(records: unknown[]): void {
    this.chunks = this.encodeChunks(records);
  }

  pull(): PullResult<ResultChunk> {
    return this.chunks.length > 0 ? this.chunks.splice(0) : 'ready';
  }
}

/** Coalesces encoded chunks while a message is in flight, because a message costs more than encoding most chunks. */
class DeliverOperator implements Operator<unknown, never> {
  private inFlightBytes = 0;
  private readonly bufferedChunks: ResultChunk[] = [];
  private bufferedBytes = 0;

  constructor(
    private readonly isEncoded: boolean,
    private readonly context: OperatorContext,
  ) {}

  push(records: unknown[]): void {
    if (!this.isEncoded) this.sendChunk({ count: records.length, content: records });
    else {
      for (const chunk of records as ResultChunk[]) {
        this.bufferedChunks.push(chunk);
        this.bufferedBytes += MESSAGE_OVERHEAD_BYTES + chunk.content.length;
        if (this.inFlightBytes === 0 || this.bufferedBytes >= COALESCE_BYTES) this.flush();
      }
    }
  }

  pull(): PullResult<never> {
    return this.inFlightBytes > MAX_IN_FLIGHT_BYTES ? 'blocked' : 'ready';
  }

  flush(): void {
    const chunks = this.bufferedChunks.splice(0);
    this.bufferedBytes = 0;
    if (chunks.length > 0) this.sendChunk(chunks.length === 1 ? chunks[0] : concatChunks(chunks));
  }

  advanceWatermark(time: number): void {
    if (time === Infinity) this.flush();
  }

  /** Flushes on close so that results produced before an error are delivered. */
  close(): void {
    this.flush();
  }

  private sendChunk(chunk: ResultChunk): void {
    const bytes = MESSAGE_OVERHEAD_BYTES + estimateBytes(chunk.content);
    this.inFlightBytes += bytes;
    this.context.run.countOutputRecords(chunk.count);
    void this.context.run.deliverResults(chunk).then(() => {
      this.inFlightBytes -= bytes;
      if (this.inFlightBytes === 0) this.flush();
      this.context.wake();
    });
  }
}

const concatChunks = (chunks: ResultChunk[]): ResultChunk => ({
  count: chunks.reduce((sum, { count }) => sum + count, 0),
  content: Buffer.concat(chunks.map(({ content }) => content as Uint8Array)),
});

export function createResultsNode(lastNode: PlanNode, format: ResultFormat): PlanNode {
  if (lastNode.kind === 'operator' && lastNode.sink) return lastNode;
  const isEncoded = format !== 'values';
  const createEncodeOperator = (context: OperatorContext) =>
    new EncodeOperator(createChunkEncoder(format as 'pages' | 'ndjson', context));
  const results: OperatorNode = {
    kind: 'operator',
    name: 'results',
    deliversResults: true,
    input: isEncoded
      ? { kind: 'operator', name: '', input: lastNode, order: 'preserved', createOperator: createEncodeOperator }
      : lastNode,
    order: 'preserved',
    exchange: {
      route: 'gather',
      needsOrder: true,
      isForOrderOnly: true,
      getWeight: isEncoded ? (chunk: ResultChunk) => chunk.count : undefined,
    },
    createOperator: (context) => new DeliverOperator(isEncoded, context),
  };
  return results;
}
