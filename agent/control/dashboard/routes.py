"""Every route of the dashboard."""

from agent.control.dashboard import (
    actions,
    incidents_page,
    pages,
    report_page,
    session,
    worker_page,
)

ROUTES = [
    route
    for module in (session, actions, pages, worker_page, incidents_page, report_page)
    for route in module.routes
]
