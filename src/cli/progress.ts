/** Writes a run's progress and logs to standard error: redrawn progress bars on a TTY, plain lines otherwise. */
import { formatBytes, formatCount, formatDuration } from '../base/settings/units.ts';
import type { Progress } from '../coordinator/metrics/run-metrics.ts';
import type { StageSummary } from '../plan/stats.ts';

const BAR_WIDTH = 16;
const NON_TTY_INTERVAL_MS = 5000;

function formatBar({ done }: StageSummary): string {
  if (done === undefined) return `${'·'.repeat(BAR_WIDTH)}     `;
  const filledWidth = Math.round(done * BAR_WIDTH);
  return `${'█'.repeat(filledWidth)}${'░'.repeat(BAR_WIDTH - filledWidth)} ${String(Math.floor(done * 100)).padStart(3)}%`;
}

const formatCounts = ({ recordsIn, recordsOut, subtasks }: StageSummary) =>
  subtasks
    ? `${formatCount(subtasks.finished)} of ${formatCount(subtasks.total)} subtasks`
    : `${formatCount(recordsIn)} in, ${formatCount(recordsOut)} out`;

function formatGauges({ lag, watermark }: StageSummary): string {
  const lagText = lag && (lag.records === undefined ? formatBytes(lag.bytes ?? 0) : formatCount(lag.records));
  const watermarkText = watermark === undefined ? undefined : (new Date(watermark).toJSON() ?? watermark);
  return `${lagText ? `, lag ${lagText}` : ''}${watermarkText === undefined ? '' : `, watermark ${watermarkText}`}`;
}

const formatStreamLines = ({ rejects, checkpoint }: Progress): string[] => [
  ...(rejects ? [`${formatCount(rejects)} rejected`] : []),
  ...(checkpoint
    ? [`checkpoint ${checkpoint.id}: ${formatBytes(checkpoint.bytes)} in ${formatDuration(checkpoint.durationMs)}`]
    : []),
];

export class ProgressDisplay {
  private drawnLineCount = 0;
  private nextNonTtyReportMs = NON_TTY_INTERVAL_MS;
  private isMidLine = false;

  constructor(private readonly stream: NodeJS.WriteStream) {}

  readonly log = (text: string): void => {
    this.clear();
    this.isMidLine = !text.endsWith('\n');
    this.stream.write(text);
  };

  readonly renderProgress = (progress: Progress): void => {
    const { state, stages, durationMs } = progress;
    if (state !== 'running' || stages.length === 0 || this.isMidLine) return;
    if (this.stream.isTTY) {
      const lines = stages
        .slice(0, (this.stream.rows || 24) - 3)
        .map(
          (stage) =>
            `${stage.id} ${formatBar(stage)} ${(formatCounts(stage) + formatGauges(stage)).padEnd(30)} ${stage.steps.join(' → ')}`,
        )
        .concat(formatStreamLines(progress));
      this.clear();
      // Truncates to the terminal width: a wrapped line would make `drawnLineCount` too low for `clear`.
      this.stream.write(lines.map((line) => `${line.slice(0, (this.stream.columns || 80) - 1)}\n`).join(''));
      this.drawnLineCount = lines.length;
    } else if (durationMs >= this.nextNonTtyReportMs) {
      this.nextNonTtyReportMs = durationMs + NON_TTY_INTERVAL_MS;
      const parts = stages.map(
        (stage) =>
          `stage ${stage.id}${stage.done === undefined ? '' : ` ${Math.floor(stage.done * 100)}%`}: ${formatCounts(stage)}${formatGauges(stage)}`,
      );
      this.stream.write(`${formatDuration(durationMs)}  ${[...parts, ...formatStreamLines(progress)].join('; ')}\n`);
    }
  };

  clear(): void {
    if (this.drawnLineCount > 0) this.stream.write(`\r\x1b[${this.drawnLineCount}A\x1b[0J`);
    this.drawnLineCount = 0;
  }

  /** Prints an engine message on a new line, even if the job's last log output had no trailing newline. */
  printLine(line: string): void {
    this.log(`${this.isMidLine ? '\n' : ''}${line}\n`);
  }
}
