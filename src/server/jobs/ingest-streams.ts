/** The server's ingest streams. A stream accepts requests while a deployed job reads it, even with no active run. */
import { inspectValue, MillraceError } from '../../base/errors/errors.ts';
import { StreamLog } from '../../store/stream-log.ts';
import { readLastReaders } from '../../store/stream-store.ts';
import type { SessionContext } from '../context.ts';
import type { JobVersion } from './version.ts';

export class IngestStreams {
  private readonly logs = new Map<string, StreamLog>();
  /** Maps a stream name to the job that last read it. A name derived from run params is in no job definition. */
  private lastReaderJobs = new Map<string, string>();

  constructor(
    private readonly context: SessionContext,
    private readonly jobs: ReadonlyMap<string, { currentVersion: JobVersion; running: { size: number } }>,
  ) {}

  async loadLastReaders(): Promise<void> {
    this.lastReaderJobs = await readLastReaders(this.context.db);
  }

  getReadableLog(name: string, job: string): StreamLog {
    const log = this.getOrCreateLog(name);
    if (log.readerRunId === undefined) this.lastReaderJobs.set(name, job);
    return log;
  }

  getWritableLog(name: string): StreamLog {
    if (this.isKnownStream(name)) return this.getOrCreateLog(name);
    throw new MillraceError('NOT_FOUND', `No deployed job reads a stream named ${inspectValue(name)}.`, {
      hint: 'Check that the name matches the argument of fromHttp, and that the job is deployed.',
    });
  }

  private isKnownStream(name: string): boolean {
    const { jobs } = this;
    const lastReaderJob = jobs.get(this.lastReaderJobs.get(name) ?? '');
    if (lastReaderJob && (lastReaderJob.running.size > 0 || !lastReaderJob.currentVersion.definition.endpoints))
      return true;
    return jobs.values().some(({ currentVersion }) => currentVersion.definition.endpoints?.includes(name));
  }

  private getOrCreateLog(name: string): StreamLog {
    const { db, limits } = this.context;
    return this.logs.getOrInsertComputed(name, () => new StreamLog(db, name, limits.streamBytes));
  }
}
