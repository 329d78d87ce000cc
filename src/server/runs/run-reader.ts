/** Reads active and finished runs and their output. */
import { inspectValue, MillraceError, unpackError } from '../../base/errors/errors.ts';
import type { Settings } from '../../base/settings/settings.ts';
import { formatBytes } from '../../base/settings/units.ts';
import type { LineChunk, Run, RunDetail, RunFailure, RunQuery } from '../../client/api-types.ts';
import type { Charts } from '../../coordinator/metrics/charts.ts';
import { getRejectPartsDirectory, getRejectsFilePath } from '../../coordinator/run/run-files.ts';
import { getFileSystem, readBlocks } from '../../files/file-systems.ts';
import { type Chunk, ChunkStore } from '../../store/chunk-store.ts';
import type { RunRow } from '../../store/history-store.ts';
import type { SessionContext } from '../context.ts';
import type { Catalog } from '../jobs/catalog.ts';
import type { JobVersion } from '../jobs/version.ts';
import { toRunView } from '../views.ts';
import type { LiveRun } from './live-run.ts';

const DEFAULT_PAGE_SIZE = 50;
const MAX_PAGE_SIZE = 1000;

const createRunNotFoundError = (id: string) =>
  new MillraceError('NOT_FOUND', `There is no run ${inspectValue(id)}.`, {
    hint: '"millrace runs" lists the runs. Old runs are removed according to history.policy.',
  });

export const createAlreadyFinishedError = ({ id, state }: Run): MillraceError =>
  new MillraceError('CONFLICT', `The run ${id} has already finished, with the state ${state}.`, {
    hint: 'Only a queued or running run can be cancelled.',
  });

const toLineChunk = ({ position, end_position, bytes }: Chunk): LineChunk => ({
  offset: position,
  count: end_position - position,
  bytes,
});

export function createLogGapNotice(startOffset: number, endOffset: number, retainedBytes: number): LineChunk {
  const notice = `[${endOffset - startOffset} lines were trimmed: only the last ${formatBytes(retainedBytes)} of a log are retained.]\n`;
  return { offset: endOffset, count: 0, bytes: Buffer.from(notice) };
}

export async function* readRejectFiles(settings: Settings, runId: string): AsyncGenerator<Uint8Array> {
  const path = getRejectsFilePath(settings, runId);
  const fileSystem = getFileSystem(path);
  const partPaths = (await fileSystem.list(getRejectPartsDirectory(settings, runId))).map((part) => part.path).sort();
  for (const filePath of [...partPaths, path]) {
    const file = await fileSystem.stat(filePath);
    // Each block is copied, since the next one overwrites it.
    if (file) for await (const block of readBlocks(file)) yield Buffer.from(block);
  }
}

export function toRunDetail(row: RunRow, version: JobVersion, liveRun?: LiveRun): RunDetail {
  return {
    ...toRunView(row, version),
    settings: version.getSettingViews(JSON.parse(row.overrides)),
    progress: liveRun?.progress ?? null,
    summary: JSON.parse(row.summary ?? 'null'),
  };
}

export class RunReader {
  constructor(
    private readonly context: SessionContext,
    private readonly catalog: Catalog,
    private readonly liveRuns: ReadonlyMap<string, LiveRun>,
  ) {}

  async getRow(id: string): Promise<RunRow> {
    const row = this.liveRuns.get(id)?.row ?? (/^\w+$/.test(id) ? await this.context.history.findRun(id) : undefined);
    if (!row) throw createRunNotFoundError(id);
    return { ...row };
  }

  async getDetail(id: string): Promise<RunDetail> {
    const row = await this.getRow(id);
    return toRunDetail(row, await this.getVersion(row), this.liveRuns.get(id));
  }

  async getCharts(id: string): Promise<Charts> {
    await this.getRow(id);
    const liveCharts = this.liveRuns.get(id)?.coordinator?.getCharts();
    return liveCharts ?? JSON.parse((await this.context.history.readCharts(id)) ?? '{"samples":[],"tasks":[]}');
  }

  async listRuns({ job, state, before, limit = DEFAULT_PAGE_SIZE }: RunQuery): Promise<Run[]> {
    if (job !== undefined) this.catalog.getJob(job);
    const serial = before === undefined ? undefined : (await this.getRow(before)).serial;
    const runs: Run[] = [];
    let version: JobVersion | undefined;
    for (const row of await this.context.history.listRuns({
      job,
      state,
      before: serial,
      limit: Math.min(limit, MAX_PAGE_SIZE),
    })) {
      if (version?.row.job !== row.job || version.row.version !== row.version)
        version = await this.catalog.findVersion(row);
      if (version) runs.push(toRunView({ ...row, note: (this.liveRuns.get(row.id)?.row ?? row).note }, version));
    }
    return runs;
  }

  async *readResults(id: string, startOffset: number, signal: AbortSignal): AsyncGenerator<LineChunk> {
    const { db, watchers, limits } = this.context;
    const store = new ChunkStore(db, id, 'results');
    let offset = startOffset;
    for await (const _ of watchers.watchChanges(id, signal)) {
      // Read the row before the chunks: if the run has finished, all of its results are already stored.
      const row = await this.getRow(id);
      if (row.trigger === 'pipe') {
        throw new MillraceError(
          'GONE',
          `The results of the run ${id} were streamed to its /pipe response, and were not stored.`,
          {
            hint: 'Repeat the /pipe request.',
          },
        );
      }
      for (
        let chunks = await store.readAndMarkSent(offset);
        chunks.length > 0;
        chunks = await store.readAndMarkSent(offset)
      ) {
        const [{ position }] = chunks;
        if (position > offset) {
          const reason = `the requested offset is ${offset}, and a server retains at most ${formatBytes(limits.resultBytes)} of results that have been read`;
          throw new MillraceError(
            'GONE',
            `The results of the run ${id} before offset ${position} were trimmed: ${reason}.`,
            {
              hint: `Read from offset ${position}, or write results this large to a sink.`,
            },
          );
        }
        watchers.notifyWatchers(id);
        yield* chunks.map(toLineChunk);
        offset = chunks[chunks.length - 1].end_position;
        signal.throwIfAborted();
      }
      if (row.finished_at === null) continue;
      // Throws `NOT_FOUND` if the job was removed during the read, which also deletes the remaining results.
      await this.getRow(id);
      if (row.failure !== null) throw unpackError((JSON.parse(row.failure) as RunFailure).packed);
      if (row.state === 'succeeded') return;
      throw new MillraceError('CONFLICT', `The run ${id} did not start. ${row.note}`, {
        hint: 'Start a new run later, or set job.overlap to queue.',
      });
    }
  }

  async *readLogs(id: string, startOffset: number, follow: boolean, signal: AbortSignal): AsyncGenerator<LineChunk> {
    const { db, watchers, limits } = this.context;
    const store = new ChunkStore(db, id, 'log');
    let offset = startOffset;
    for await (const _ of watchers.watchChanges(id, signal)) {
      const row = await this.getRow(id);
      for (let chunks = await store.read(offset); chunks.length > 0; chunks = await store.read(offset)) {
        const [{ position }] = chunks;
        if (position > offset) yield createLogGapNotice(offset, position, limits.logBytes);
        yield* chunks.map(toLineChunk);
        offset = chunks[chunks.length - 1].end_position;
        signal.throwIfAborted();
      }
      if (!follow || row.finished_at !== null) return;
    }
  }

  async *readRejects(id: string): AsyncGenerator<Uint8Array> {
    const row = await this.getRow(id);
    yield* readRejectFiles((await this.getVersion(row)).getSettings(), id);
  }

  private async getVersion(row: RunRow): Promise<JobVersion> {
    const version = await this.catalog.findVersion(row);
    if (!version) throw createRunNotFoundError(row.id);
    return version;
  }
}
