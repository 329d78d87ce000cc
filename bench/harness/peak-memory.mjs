/**
 * Measures the peak RSS of a run's largest worker by polling /proc, since workers are killed and cannot report it.
 * Growth during a worker's last polling interval is not measured.
 */
import { existsSync, readdirSync, readFileSync } from 'node:fs';

const POLL_INTERVAL_MS = 20;

function readProc(pid, file) {
  try {
    return readFileSync(`/proc/${pid}/${file}`, 'latin1');
  } catch {
    // The process has exited.
    return '';
  }
}

const parseStatusField = (status, name) => Number(status.match(new RegExp(`^${name}:\\s*(\\d+)`, 'm'))?.[1] ?? 0);

export const readRssBytes = (pid) => parseStatusField(readProc(pid, 'status'), 'VmRSS') * 1024;

function readPeakKb(pid) {
  const status = readProc(pid, 'status');
  // Some sandboxed kernels do not report the high-water mark, VmHWM.
  return parseStatusField(status, 'VmHWM') || parseStatusField(status, 'VmRSS');
}

/** Calls `onPeak` with each new peak RSS in bytes until `parent` exits. Does nothing if /proc is unavailable. */
export function watchWorkers(parent, onPeak) {
  if (!existsSync('/proc/self/status')) return;
  const isChild = new Map();
  let peakKb = 0;
  const timer = setInterval(() => {
    for (const pid of readdirSync('/proc')) {
      if (!isChild.has(pid))
        isChild.set(pid, /^\d/.test(pid) && parseStatusField(readProc(pid, 'status'), 'PPid') === parent.pid);
      // Skips child processes that are not workers, such as esbuild.
      if (!isChild.get(pid) || !readProc(pid, 'cmdline').includes('worker.cjs')) continue;
      const kb = readPeakKb(pid);
      if (kb <= peakKb) continue;
      peakKb = kb;
      onPeak(kb * 1024);
    }
  }, POLL_INTERVAL_MS);
  parent.on('exit', () => clearInterval(timer));
}

/** Like `watchWorkers`, but measures the process `child` itself. */
export function watchProcess(child, onPeak) {
  let peakKb = 0;
  const timer = setInterval(() => {
    peakKb = Math.max(peakKb, readPeakKb(child.pid));
    if (peakKb > 0) onPeak(peakKb * 1024);
  }, POLL_INTERVAL_MS);
  child.on('exit', () => clearInterval(timer));
}
