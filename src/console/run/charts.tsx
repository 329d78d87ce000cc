/** SVG line charts. A canvas would add a compositor layer, which the browser composites again on every frame. */
import { useState } from 'preact/hooks';
import type { Charts } from '../api-types.ts';
import { Section } from '../components/basics.tsx';
import { formatBytes, formatCompact, formatDuration } from '../format.ts';
import { getStageColor } from './colors.ts';
import { TimeAxis } from './timeline.tsx';

const AXIS_FRACTIONS = [1, 0.5, 0];

interface ChartProps {
  timesMs: number[];
  lines: { label: string; color: string; values: number[] }[];
  formatValue(value: number): string;
  /** The y-axis maximum is rounded up to a multiple of a power of `base`. */
  base: number;
}

function Chart({ timesMs, lines, formatValue, base }: ChartProps) {
  const [pointerFraction, setPointerFraction] = useState<number>();
  const spanMs = timesMs[timesMs.length - 1] || 1;
  const peak = Math.max(2, ...lines.map(({ values }) => Math.max(...values)));
  const step = base ** Math.floor(Math.log(peak / 2) / Math.log(base));
  const axisMax = 2 * step * Math.ceil(peak / 2 / step);
  const selectedIndex = timesMs.findLastIndex((atMs, index) => index === 0 || atMs <= (pointerFraction ?? 1) * spanMs);
  function handlePointerMove({ clientX, currentTarget }: PointerEvent) {
    const { left, width } = (currentTarget as Element).getBoundingClientRect();
    setPointerFraction((clientX - left) / width);
  }
  return (
    <div class="chart">
      <div class="levels quiet">
        {AXIS_FRACTIONS.map((fraction) => (
          <span key={fraction}>{formatValue(fraction * axisMax)}</span>
        ))}
      </div>
      <svg
        viewBox="0 0 100 100"
        preserveAspectRatio="none"
        role="img"
        aria-label={`Over time, up to ${formatValue(peak)}`}
        onPointerMove={handlePointerMove}
        onPointerLeave={() => setPointerFraction(undefined)}
      >
        <path
          d={`M0 0H100M0 50H100${pointerFraction === undefined ? '' : `M${(100 * timesMs[selectedIndex]) / spanMs} 0V100`}`}
        />
        {lines.map(({ label, color, values }) => (
          <polyline
            key={label}
            stroke={color}
            points={values
              .map((value, index) => `${(100 * timesMs[index]) / spanMs},${100 - (100 * value) / axisMax}`)
              .join(' ')}
          />
        ))}
      </svg>
      <TimeAxis spanMs={spanMs} />
      <p class="key">
        <span>At {formatDuration(timesMs[selectedIndex])}</span>
        {lines.map(({ label, color, values }) => (
          <span key={label}>
            <i style={{ background: color }} /> {label}: {formatValue(values[selectedIndex])}
          </span>
        ))}
      </p>
    </div>
  );
}

export function RunCharts({ samples, isRunning }: Pick<Charts, 'samples'> & { isRunning: boolean }) {
  if (samples.length < 2)
    return <p class="quiet">{isRunning ? 'Charts appear in a moment.' : 'The run was too short for charts.'}</p>;
  const times = samples.map(({ atMs }) => atMs);
  const computeRates = (stage: number) =>
    samples.map(({ atMs, recordsIn }, index) => {
      const previous = samples[index - 1];
      const recordCount = (recordsIn[stage] ?? 0) - (previous?.recordsIn[stage] ?? 0);
      return Math.max(0, (1000 * recordCount) / (atMs - (previous?.atMs ?? 0) || 1));
    });
  const throughput = samples[samples.length - 1].recordsIn.map((_, stage) => ({
    label: `Stage ${stage}`,
    color: getStageColor(stage),
    values: computeRates(stage),
  }));
  const memory = { label: 'All workers', color: 'var(--quiet)', values: samples.map(({ memoryBytes }) => memoryBytes) };
  return (
    <div class="pair">
      <Section title="Throughput" aside={<span class="quiet">records in, per second</span>}>
        <Chart timesMs={times} lines={throughput} formatValue={formatCompact} base={10} />
      </Section>
      <Section title="Memory" aside={<span class="quiet">{formatBytes(Math.max(...memory.values))} at its peak</span>}>
        <Chart timesMs={times} lines={[memory]} formatValue={formatBytes} base={2} />
      </Section>
    </div>
  );
}
