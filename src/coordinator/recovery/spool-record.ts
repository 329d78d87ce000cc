/** Tracks the spool files of finished tasks. Persisted with the run, so that a resumed run skips those tasks. */
import { computeDigest } from '../../base/digest.ts';
import type { SpoolFile } from '../../exchange/spool-writer.ts';
import { joinPath, writeWholeFile } from '../../files/file-systems.ts';
import type { Graph } from '../../plan/graph.ts';
import type { ExecutionPlan, RunSpec, SpoolWiring } from '../../protocol/rpc.ts';
import type { FailoverRegion } from '../../scheduler/failover-regions.ts';
import type { RejectStore } from '../commit/reject-store.ts';
import type { RunRecord } from '../run/run-record.ts';
import type { SpoolProgress } from './stored-recovery.ts';

const MARKER_FILE_NAME = 'run';
/** Tasks per slot in each stage. Smaller tasks reduce the work that is recomputed when a task is lost. */
const TASKS_PER_SLOT = 4;
const MIN_TASKS = 16;

export const getSpoolParallelism = (slotCount: number): number => Math.max(MIN_TASKS, TASKS_PER_SLOT * slotCount);

export class SpoolRecord {
  /** True if a task's spooled output ends in an error, which every retry of its consumers would read again. */
  containsError = false;
  readonly progress: SpoolProgress;
  private readonly graph: Graph;

  constructor(
    private readonly directory: string,
    { settings, parallelism }: RunSpec,
    { graph, plannerContext }: ExecutionPlan,
    private readonly record: RunRecord,
  ) {
    const bufferSizeSettings = [
      'sink.max-buffer-size',
      'sink.max-broadcast-buffer-size',
      'exchange.max-buffer-size',
    ] as const;
    const framing = [settings['exchange.compression-codec'], ...bufferSizeSettings.map((name) => settings[name])];
    const digest = computeDigest([directory, graph, plannerContext.splitSets, framing]).join();
    const previousProgress = record.recovery.spool;
    this.progress =
      previousProgress?.digest === digest
        ? structuredClone(previousProgress)
        : { parallelism, digest, files: {}, shares: {} };
    this.graph = graph;
  }

  /** Writes a marker file that must be accessible to every worker, and returns its path. */
  async open(): Promise<string> {
    const path = joinPath(this.directory, MARKER_FILE_NAME);
    await writeWholeFile(path, [Buffer.from('Millrace removes this directory when its run succeeds.\n')]);
    return path;
  }

  /** Returns the regions that a previous attempt finished, excluding those downstream of a region to recompute. */
  recoverFinishedRegions(regions: FailoverRegion[]): FailoverRegion[] {
    const { files } = this.progress;
    const isOutputStage = (stage: number) => this.graph.stages[stage].sink || this.graph.stages[stage].delivers;
    const isStored = (region: FailoverRegion) =>
      this.getOutputKeys(region).length > 0 && this.getOutputKeys(region).every((outputKey) => outputKey in files);
    let finishedRegions = regions.filter((region) => !region.stages.some(isOutputStage) && isStored(region));
    for (let previousCount = Infinity; finishedRegions.length < previousCount;) {
      previousCount = finishedRegions.length;
      const recomputedStages = new Set(
        regions.flatMap((region) => (finishedRegions.includes(region) ? [] : region.stages)),
      );
      finishedRegions = finishedRegions.filter(
        ({ upstreamStages }) => !upstreamStages.some((stage) => recomputedStages.has(stage)),
      );
    }
    for (const outputKey of regions.flatMap((region) =>
      finishedRegions.includes(region) ? [] : this.getOutputKeys(region),
    ))
      delete files[outputKey];
    return finishedRegions;
  }

  /** Returns the spool wiring of each edge that crosses the region boundary, by edge id. */
  getSpoolWirings({ stages }: FailoverRegion): Record<number, SpoolWiring> {
    const wirings: Record<number, SpoolWiring> = {};
    for (const { id, from, to } of this.graph.edges) {
      if (stages.includes(from) === stages.includes(to)) continue;
      const producerCount = stages.includes(to) ? this.graph.stages[from].tasks : 0;
      wirings[id] = {
        directory: this.directory,
        files: Array.from({ length: producerCount }, (_, task) => this.progress.files[`${id}.${task}`]),
      };
    }
    return wirings;
  }

  async recordFinishedRegion(
    region: FailoverRegion,
    files: Record<string, SpoolFile>,
    rejects: RejectStore,
  ): Promise<void> {
    Object.assign(this.progress.files, files);
    this.containsError ||= Object.values(files).some(({ hasError }) => hasError);
    if (this.containsError || this.getOutputKeys(region).length === 0) return;
    const spool = structuredClone(this.progress);
    await rejects.uploadFile();
    await this.record.saveRecovery({ spool });
  }

  private getOutputKeys({ tasks, stages }: FailoverRegion): string[] {
    return this.graph.edges.flatMap(({ id, from, to }) =>
      stages.includes(to) ? [] : tasks.filter(({ stage }) => stage === from).map(({ task }) => `${id}.${task}`),
    );
  }
}
