/** A worker's output buffers and exchange clients for one execution, on the main thread, where no user code blocks. */

import type { RpcEndpoint } from '../base/async/rpc-endpoint.ts';
import type { Settings } from '../base/settings/settings.ts';
import { ExchangeClient, getRequestTimeoutMs } from '../exchange/client.ts';
import { createDirectConnection } from '../exchange/direct-connection.ts';
import { type Endpoint, openEndpoint } from '../exchange/endpoint.ts';
import { FetchSlots } from '../exchange/fetch-slots.ts';
import { createHttpConnection } from '../exchange/http-connection.ts';
import { OutputBuffer } from '../exchange/output-buffer.ts';
import { type Connection, createExchangeStats } from '../exchange/protocol.ts';
import { createSpoolConnection } from '../exchange/spool-connection.ts';
import { type SpoolFile, SpoolWriter } from '../exchange/spool-writer.ts';
import { createHttpTransport, type Transport } from '../exchange/transport.ts';
import { joinPath } from '../files/file-systems.ts';
import type { Frame } from '../page/frame.ts';
import type { WorkerGauges } from '../plan/stats.ts';
import type { DeploymentDescriptor, ListenOptions } from '../protocol/rpc.ts';
import {
  type ClientWiring,
  createEdgeWirings,
  crossesSocket,
  type EdgeWiring,
  getProducerClients,
} from '../protocol/wiring.ts';
import type { EdgePort, HostEvents } from './host-calls.ts';

export interface ExchangeManagerOptions {
  descriptor: DeploymentDescriptor;
  worker: number;
  getExecutor(thread: number): RpcEndpoint<HostEvents>;
  onError(error: unknown): void;
  wrapTransport?(transport: Transport): Transport;
}

/** An exchange client and its reader tasks. A frame counts against the buffer until every reader has processed it. */
interface SharedClient {
  client: ExchangeClient;
  /** The processed byte count of each active reader, by task index. */
  processedBytes: Map<number, number>;
  freedBytes: number;
}

export class ExchangeManager {
  readonly stats = createExchangeStats();
  private readonly settings: Settings;
  private readonly wirings: EdgeWiring[];
  private readonly outputBuffers = new Map<string, OutputBuffer>();
  private readonly clients = new Map<string, SharedClient>();
  private readonly spoolWriters = new Map<string, SpoolWriter>();
  private endpoint: Endpoint | undefined;
  private http: ReturnType<typeof createHttpTransport> | undefined;

  constructor(private readonly options: ExchangeManagerOptions) {
    const { descriptor, worker } = options;
    this.settings = descriptor.spec.settings;
    this.wirings = createEdgeWirings(descriptor);
    for (const wiring of this.wirings) {
      for (const [task, slot] of descriptor.placement[wiring.edge.from].entries()) {
        if (slot.worker !== worker) continue;
        if (descriptor.spooledEdges[wiring.edge.id])
          this.addSpoolWriter(wiring, task, options.getExecutor(slot.thread));
        else this.addOutputBuffer(wiring, task, options.getExecutor(slot.thread));
      }
    }
  }

  async listen({ token, address }: ListenOptions): Promise<string> {
    this.http = createHttpTransport(token, getRequestTimeoutMs(this.settings['exchange.max-error-duration']));
    this.endpoint = await openEndpoint(token, (name) => this.outputBuffers.get(name), address);
    return this.endpoint.origin;
  }

  connect(origins: (string | undefined)[]): void {
    const fetchSlots = new FetchSlots(this.settings['exchange.client-threads']);
    const transport = this.http && (this.options.wrapTransport?.(this.http.transport) ?? this.http.transport);
    for (const wiring of this.wirings) {
      for (const client of wiring.clients.filter(({ worker }) => worker === this.options.worker)) {
        const connections = client.producers.map((producer) =>
          this.createConnection(wiring, producer, client, origins, transport),
        );
        this.addClient(wiring, client, connections, fetchSlots);
      }
    }
  }

  enqueueFrame({ edge, task }: EdgePort, frame: Frame, target: number): void {
    (this.outputBuffers.get(this.getBufferName(edge, task)) ?? this.spoolWriters.get(`${edge}.${task}`))?.add(
      frame,
      target,
    );
  }

  getBufferFills(): WorkerGauges['bufferUtilizations'] {
    const { placement } = this.options.descriptor;
    const getMaxBufferedBytes = (edge: number, stage: number, getBufferedBytes: (name: string) => number | undefined) =>
      Math.max(0, ...placement[stage].map((_, task) => getBufferedBytes(this.getBufferName(edge, task)) ?? 0));
    return this.wirings.map(({ edge: { id, from, to }, outputBufferBytes, clientBufferBytes }) => ({
      edge: id,
      sinkFill:
        getMaxBufferedBytes(id, from, (name) => this.outputBuffers.get(name)?.retainedBytes) / outputBufferBytes,
      clientFill:
        getMaxBufferedBytes(id, to, (name) => this.clients.get(name)?.client.bufferedBytes) / clientBufferBytes,
    }));
  }

  async finishSpool(): Promise<Record<string, SpoolFile>> {
    const files = [...this.spoolWriters].map(async ([name, writer]) => [name, await writer.finish()]);
    return Object.fromEntries(await Promise.all(files));
  }

  acknowledgeBytes({ edge, task }: EdgePort, bytes: number): void {
    const sharedClient = this.clients.get(this.getBufferName(edge, task));
    const previousBytes = sharedClient?.processedBytes.get(task);
    if (!sharedClient || previousBytes === undefined) return;
    sharedClient.processedBytes.set(task, previousBytes + bytes);
    this.freeProcessedBytes(sharedClient);
  }

  releaseInput({ edge, task }: EdgePort): void {
    const sharedClient = this.clients.get(this.getBufferName(edge, task));
    if (!sharedClient?.processedBytes.delete(task)) return;
    if (sharedClient.processedBytes.size === 0) sharedClient.client.release();
    else this.freeProcessedBytes(sharedClient);
  }

  async close(): Promise<void> {
    for (const { client } of this.clients.values()) client.abort();
    for (const outputBuffer of this.outputBuffers.values()) outputBuffer.close();
    this.endpoint?.close();
    await Promise.all([this.http?.close(), ...[...this.spoolWriters.values()].map((writer) => writer.close())]);
  }

  private getBufferName(edge: number, task: number): string {
    return `${this.options.descriptor.id}.${edge}.${task}`;
  }

  private addOutputBuffer(wiring: EdgeWiring, task: number, executor: RpcEndpoint<HostEvents>): void {
    const port = { executionId: this.options.descriptor.id, edge: wiring.edge.id, task };
    const outputBuffer = new OutputBuffer({
      consumerCount: getProducerClients(wiring, task).length,
      maxResponseBytes: this.settings['exchange.max-response-size'],
      stats: this.stats,
      onFreed: (bytes) => executor.send('onOutputFreed', port, bytes),
      onAllReleased: () => executor.send('onOutputAbandoned', port),
    });
    this.outputBuffers.set(this.getBufferName(port.edge, task), outputBuffer);
  }

  private addSpoolWriter(
    { edge, outputBufferBytes }: EdgeWiring,
    task: number,
    executor: RpcEndpoint<HostEvents>,
  ): void {
    const { descriptor, onError } = this.options;
    const port = { executionId: descriptor.id, edge: edge.id, task };
    // The path includes the execution id, so an earlier attempt that is still running cannot overwrite the file.
    const path = joinPath(descriptor.spooledEdges[edge.id].directory, this.getBufferName(edge.id, task));
    const onFreed = (bytes: number) => executor.send('onOutputFreed', port, bytes);
    this.spoolWriters.set(
      `${edge.id}.${task}`,
      new SpoolWriter({ path, limitBytes: outputBufferBytes, onFreed, onError }),
    );
  }

  private createConnection(
    { edge }: EdgeWiring,
    producer: number,
    client: ClientWiring,
    origins: (string | undefined)[],
    transport?: Transport,
  ): Connection {
    const { worker } = this.options.descriptor.placement[edge.from][producer];
    const { stats, settings } = this;
    const spooled = this.options.descriptor.spooledEdges[edge.id];
    if (spooled) return createSpoolConnection(spooled.files[producer] as SpoolFile, client.consumer, stats);
    const bufferName = this.getBufferName(edge.id, producer);
    if (!crossesSocket(worker, client.worker, settings))
      return createDirectConnection(this.outputBuffers.get(bufferName) as OutputBuffer, client.consumer, stats);
    const verifiesIntegrity = settings['exchange.data-integrity-verification'] !== 'NONE';
    return createHttpConnection({
      transport: transport as Transport,
      origin: origins[worker] as string,
      bufferName,
      consumer: client.consumer,
      verifiesChecksums: verifiesIntegrity,
      stats,
    });
  }

  private addClient(
    { edge, clientBufferBytes }: EdgeWiring,
    { tasks }: ClientWiring,
    connections: Connection[],
    fetchSlots: FetchSlots,
  ): void {
    const { descriptor, getExecutor, onError } = this.options;
    const { settings, stats } = this;
    const processedBytes = new Map(tasks.map((task) => [task, 0]));
    const getReaders = () =>
      [...processedBytes.keys()].map((task) => ({
        rpc: getExecutor(descriptor.placement[edge.to][task].thread),
        port: { executionId: descriptor.id, edge: edge.id, task },
      }));
    const client = new ExchangeClient({
      connections,
      slots: fetchSlots,
      stats,
      limitBytes: clientBufferBytes,
      maxResponseBytes: settings['exchange.max-response-size'],
      multiplier: settings['exchange.concurrent-request-multiplier'],
      mergesSegments: edge.isOrdered && edge.route !== 'forward',
      retriesCorruption: settings['exchange.data-integrity-verification'] === 'RETRY',
      maxErrorMs: settings['exchange.max-error-duration'],
      onError,
      onFrame(frame, producer) {
        const [firstReader, ...otherReaders] = getReaders();
        for (const { rpc, port } of otherReaders) rpc.send('onInputMessage', port, { kind: 'frame', frame, producer });
        firstReader.rpc.sendWithTransfer(frame, 'onInputMessage', firstReader.port, { kind: 'frame', frame, producer });
      },
      onSignal(signal) {
        for (const { rpc, port } of getReaders()) rpc.send('onInputMessage', port, signal);
      },
    });
    const sharedClient = { client, processedBytes, freedBytes: 0 };
    for (const task of tasks) this.clients.set(this.getBufferName(edge.id, task), sharedClient);
  }

  private freeProcessedBytes(sharedClient: SharedClient): void {
    const bytes = Math.min(...sharedClient.processedBytes.values()) - sharedClient.freedBytes;
    sharedClient.freedBytes += bytes;
    if (bytes > 0) sharedClient.client.markProcessed(bytes);
  }
}
