from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = (("desk", "0001_initial"),)

    operations = (
        migrations.AddField(
            model_name="reply",
            name="attempt",
            field=models.PositiveIntegerField(help_text="The latest attempt to send it, counting from 1.", null=True),
        ),
    )
