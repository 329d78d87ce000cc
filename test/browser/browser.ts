/** Launches the system Chromium. A test fails on a page error, a CSP violation or a cross-origin request. */
import { type Browser, chromium, type Locator, type Page } from 'playwright-core';
import { afterAll, beforeAll, expect, onTestFinished } from 'vitest';

let browser: Browser;

beforeAll(async () => {
  browser = await chromium.launch({ executablePath: process.env.CHROMIUM ?? '/usr/bin/chromium' });
});
afterAll(() => browser?.close());

export async function openPage(url: string): Promise<Page> {
  const page = await browser.newPage();
  const errors: string[] = [];
  page.on('pageerror', ({ message }) => errors.push(message));
  page.on('console', (line) => /Content Security Policy|Trusted/.test(line.text()) && errors.push(line.text()));
  page.on('request', (request) => new URL(request.url()).origin !== new URL(url).origin && errors.push(request.url()));
  onTestFinished(async () => {
    await page.close();
    expect(errors).toEqual([]);
  });
  await page.goto(url);
  return page;
}

export const waitForText = (locator: Locator, text: string): Promise<void> =>
  locator.filter({ hasText: text }).first().waitFor();

export const clickByRole = (page: Page, role: 'button' | 'link', name: string): Promise<void> =>
  page.getByRole(role, { name, exact: true }).click();

export const waitForState = (page: Page, subject: 'run' | 'subtask', state: string): Promise<void> =>
  waitForText(page.getByRole('status', { name: `State of the ${subject}` }), state);
