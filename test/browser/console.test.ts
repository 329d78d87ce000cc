import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { createJobSource } from '../support/cli.ts';
import { startLocalConsole } from '../support/local-console.ts';
import { startServer } from '../support/server.ts';
import { clickByRole, openPage, waitForState, waitForText } from './browser.ts';

/** Invoice 20 waits for the file `released` in `params.directory`. Invoice 7 fails until the file `fixed` exists. */
const INVOICES_JOB = createJobSource(
  `m.once(() => Array.from({ length: 20 }, (_, i) => i + 1)).pipe(
    m.subtasks((number) => billInvoice(number, params.directory), { label: (number) => 'Invoice ' + number, onFailure: 'reject' }),
  )`,
  "params: { directory: '.' },",
  `import { existsSync } from 'node:fs';
  async function billInvoice(number, directory) {
    while (number === 20 && !existsSync(directory + '/released')) await new Promise((resolve) => setTimeout(resolve, 20));
    if (number === 7 && !existsSync(directory + '/fixed')) throw new Error('The ledger is locked.');
    return 'billed ' + number;
  }`,
);

test('sign in, start a run, watch it, find a failed subtask by its label, and rerun it', async () => {
  const { url, token, deployJob, project } = await startServer({ files: { 'job.ts': INVOICES_JOB } });
  await deployJob();
  const page = await openPage(url);
  await page.getByLabel('Token').fill('not-the-token');
  await clickByRole(page, 'button', 'Sign in');
  await waitForText(page.getByRole('alert'), 'The token is invalid.');
  await page.getByLabel('Token').fill(token);
  await page.keyboard.press('Enter');

  await clickByRole(page, 'link', 'test');
  await page.getByLabel('directory').fill(project.directory);
  await clickByRole(page, 'button', 'Start run');
  await waitForState(page, 'run', 'running');
  await waitForText(page.getByRole('table', { name: 'Stages' }), '19 of 20');
  writeFileSync(join(project.directory, 'released'), '');
  await waitForText(page.getByRole('table', { name: 'Stages' }), '20 of 20');
  await waitForState(page, 'run', 'succeeded');

  await clickByRole(page, 'link', 'Subtasks');
  await page.getByLabel('Search by label').fill('invoice 7');
  await page.getByText('1 found').waitFor();
  await clickByRole(page, 'link', 'Invoice 7');
  await waitForState(page, 'subtask', 'failed');
  await waitForText(page.getByRole('region', { name: 'Attempt 1' }), 'The ledger is locked.');

  writeFileSync(join(project.directory, 'fixed'), '');
  await clickByRole(page, 'button', 'Rerun');
  await waitForState(page, 'subtask', 'succeeded');
  await waitForText(page.getByRole('region', { name: 'Result' }), 'billed 7');
  await page.reload();
  await waitForState(page, 'subtask', 'succeeded');
});

test('markup in a label, an input, a log and an error is shown as text', async () => {
  const markup = '<b id="mark">bold</b><img id="mark" src="/x"><script>document.title = 1</script>';
  const callbackSource = '(text) => { console.log(text); throw new Error(text); }';
  const flow = `m.once(() => [${JSON.stringify(markup)}]).pipe(m.subtasks(${callbackSource}, { label: (text) => text }))`;
  const { url, token, deployJob, callApi } = await startServer({ files: { 'job.ts': createJobSource(flow) } });
  await deployJob();
  const { id } = await callApi('POST', '/v1/jobs/test/runs');
  const page = await openPage(`${url}/runs/${id}/subtasks#token=${token}`);
  const injectedElements = page.locator('#mark');

  await waitForText(page.getByRole('region', { name: 'Failure' }), markup);
  await waitForText(page.getByRole('table', { name: 'Subtasks' }), markup);
  expect(await injectedElements.count()).toBe(0);
  await clickByRole(page, 'link', markup);
  await waitForText(page.getByRole('heading'), markup);
  for (const name of ['Input', 'Attempt 1']) await waitForText(page.getByRole('region', { name }), markup);
  expect(await injectedElements.count()).toBe(0);
});

test('a failed run shows the causes of its error', async () => {
  const error = "new Error('No report.', { cause: new Error('No ledger.', { cause: 'locked by payroll' }) })";
  const { url, token, deployJob, callApi } = await startServer({
    files: { 'job.ts': createJobSource(`m.once(() => { throw ${error}; })`) },
  });
  await deployJob('job.ts', '--set', 'task.retries=0');
  const { id } = await callApi('POST', '/v1/jobs/test/runs');
  const page = await openPage(`${url}/runs/${id}#token=${token}`);
  const failure = page.getByRole('region', { name: 'Failure' });
  await failure.waitFor();
  expect(await failure.innerText()).toMatch(/No report\..*No ledger\..*locked by payroll/s);
});

test('the link of run --console opens the run, which can be cancelled there', async () => {
  const { link, child, exitResult } = await startLocalConsole({ 'job.ts': INVOICES_JOB });
  const page = await openPage(link);
  await waitForText(page.getByRole('table', { name: 'Stages' }), '19 of 20');
  expect(page.url()).not.toContain('token');
  await clickByRole(page, 'link', 'Subtasks');
  await waitForText(page.getByRole('row', { name: 'Invoice 7' }), 'failed');

  await clickByRole(page, 'button', 'Cancel');
  await waitForState(page, 'run', 'cancelled');
  await page.getByText('run the command again with --resume').waitFor();
  expect(await page.getByRole('button', { name: /Resume|Rerun/ }).count()).toBe(0);
  await waitForText(page.locator('.title:focus'), 'cancelled');

  child.kill('SIGINT');
  expect((await exitResult).code).toBe(130);
  await waitForText(page.getByRole('alert'), 'The connection to the server is lost');
});
