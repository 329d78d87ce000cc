/** The ingest streams that a run reads. They stay open across attempts, so POST requests succeed between attempts. */
import { MillraceError } from '../../base/errors/errors.ts';
import { formatCount } from '../../base/settings/units.ts';
import type { IngestBatch } from '../../plan/ingest.ts';
import type { ExecutionPlan, RunSpec } from '../../protocol/rpc.ts';
import { StreamLog } from '../../store/stream-log.ts';
import type { StreamRow } from '../../store/stream-store.ts';
import type { RunRequest } from '../request.ts';
import type { RunRecord } from './run-record.ts';

export class RunStreams {
  private readonly logs = new Map<string, StreamLog>();
  private stopIngestServer: (() => Promise<void>) | undefined;

  constructor(
    private readonly request: RunRequest,
    private readonly record: RunRecord,
  ) {}

  async open({ run, settings }: RunSpec, { endpoints, isUnbounded }: ExecutionPlan): Promise<void> {
    const { request, record, logs } = this;
    if (isUnbounded) request.onUnboundedSource?.();
    for (const name of endpoints.filter((endpoint) => !logs.has(endpoint))) {
      if (!request.getStreamLog && !request.startIngestServer) this.throwNoIngestServer(name);
      const log = request.getStreamLog?.(name) ?? new StreamLog(await record.pinDatabase(), name);
      const previousState = await log.claimReader(record.jobName, run.id);
      logs.set(name, log);
      const hasOwnState = previousState.run_id === run.id || record.recovery.stream?.manifest !== undefined;
      if (!hasOwnState && previousState.start_position > 0) this.reportStartPosition(name, previousState);
    }
    this.stopIngestServer ??= await request.startIngestServer?.(logs, settings);
  }

  getLog(name: string): StreamLog {
    return this.logs.get(name) as StreamLog;
  }

  async read(name: string, position: number | undefined): Promise<IngestBatch> {
    const log = this.getLog(name);
    const chunks = await log.read(position);
    const bytes = Buffer.concat(chunks.map((chunk) => chunk.bytes));
    return { bytes, nextPosition: chunks[chunks.length - 1].end_position, endPosition: log.endPosition };
  }

  async close(): Promise<void> {
    await this.stopIngestServer?.();
    for (const log of this.logs.values()) await log.releaseReader();
  }

  private reportStartPosition(name: string, { run_id, start_position, end_position }: StreamRow): void {
    const resumeCommand = this.request.serverRun ? `"millrace resume ${run_id}"` : '--resume';
    const pendingCount = end_position - start_position;
    this.request.onNotice?.(
      `The stream ${name} continues from position ${start_position}, where the run ${run_id} stopped, with ${formatCount(pendingCount)} ${pendingCount === 1 ? 'record' : 'records'} waiting. That run's state, such as open windows, is not restored: only ${resumeCommand} restores it.`,
    );
  }

  private throwNoIngestServer(name: string): never {
    throw new MillraceError('BAD_USAGE', `The job reads fromHttp('${name}'), but this run has no HTTP ingest server.`, {
      hint: 'Run it as a job with "millrace run JOB.ts --port 7420", or deploy it to a server.',
    });
  }
}
