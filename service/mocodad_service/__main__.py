from mocodad_service.cli import app

app(prog_name="mocodad")
