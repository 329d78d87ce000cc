/** Measures the overhead of an open console on a server run, including the browser's CPU usage on the same machine. */
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { chromium } from 'playwright-core';
import { runWithCluster } from '../harness/cluster.mjs';
import { formatSeconds, formatTargetStatus } from '../harness/measurements.mjs';
import { measureInterleaved } from '../harness/millrace.mjs';
import { measureWorkloads, WORKLOADS } from '../harness/workloads.mjs';

const MAX_TIME_RATIO = 1.03;
const IDLE_CPU_SECONDS = 0.035;
const MAX_IDLE_ATTEMPTS = 10;
const SELECTED_WORKLOADS = WORKLOADS.filter(({ name }) => name === 'wordcount' || name === 'sort');

/** Chromium keeps using the CPU after opening a window, which would inflate the timings with or without a console. */
async function waitUntilIdle(browser) {
  const session = await browser.newBrowserCDPSession();
  const getCpuSeconds = async () =>
    (await session.send('SystemInfo.getProcessInfo')).processInfo.reduce((sum, { cpuTime }) => sum + cpuTime, 0);
  for (let attempt = 0; attempt < MAX_IDLE_ATTEMPTS; attempt++) {
    const previousCpuSeconds = await getCpuSeconds();
    await sleep(1000);
    if ((await getCpuSeconds()) - previousCpuSeconds < IDLE_CPU_SECONDS) break;
  }
  await session.detach();
}

async function measureConsoleOverhead(bench, browser, workload, { startServer, deployJob, token }) {
  const data = await bench.ensureData(1);
  const out = join(bench.tempDirectory, 'out');
  const { api, url } = await startServer();
  await deployJob(`bench/jobs/${workload.name}.ts`);
  const createRunner = (isWatched) => async () => {
    const page = await browser.newPage();
    if (isWatched) {
      await page.goto(`${url}/#token=${token}`);
      await page.getByRole('link', { name: workload.name }).first().waitFor();
    }
    // The first `evaluate` injects Playwright's script. That cost is excluded because users do not incur it.
    await page.evaluate(() => {});
    await waitUntilIdle(browser);
    const startedMs = performance.now();
    const { id } = await api.postJson(`/v1/jobs/${workload.name}/runs`, { params: { data: data.dir, out } });
    const showRun = (path) => {
      history.pushState(null, '', path);
      dispatchEvent(new PopStateEvent('popstate'));
    };
    await Promise.all([api.getResults(id), isWatched && page.evaluate(showRun, `/runs/${id}`)]);
    const seconds = (performance.now() - startedMs) / 1000;
    if (isWatched) await page.getByText('The bottleneck was').first().waitFor();
    await page.close();
    await bench.checkOutput(workload, data, out);
    rmSync(out, { recursive: true });
    return { seconds };
  };
  const [unwatched, watched] = await measureInterleaved(bench.runs, [createRunner(false), createRunner(true)]);
  return { name: workload.name, unwatched, watched, ratio: watched.medianSeconds / unwatched.medianSeconds };
}

export async function runWatchedSection(bench) {
  const browser = await chromium.launch({ executablePath: process.env.CHROMIUM ?? '/usr/bin/chromium' });
  const rows = await measureWorkloads(SELECTED_WORKLOADS, (workload) =>
    runWithCluster(bench, (cluster) => measureConsoleOverhead(bench, browser, workload, cluster)),
  );
  await browser.close();
  const columns = {
    Workload: ({ name }) => name,
    Unwatched: ({ unwatched }) => formatSeconds(unwatched.medianSeconds),
    "With the run's page open": ({ watched }) => formatSeconds(watched.medianSeconds),
    Added: ({ ratio }) => `${(100 * (ratio - 1)).toFixed(1)}%`,
    Target: () => `${Math.round(100 * (MAX_TIME_RATIO - 1))}%`,
    Result: ({ ratio }) => formatTargetStatus(ratio <= MAX_TIME_RATIO),
  };
  return { title: 'a run on a server, with Chromium on the same cores', columns, rows };
}
